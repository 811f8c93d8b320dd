"""`convert` as it runs on a GPU, where a frozen bf16 model stays in bf16."""

import pytest
import torch
import transformers
from fulmen import hf
from fulmen.hf._conversion import picture, stages
from tiny_models import random_tokens, save_with_tokenizer, tiny


@pytest.mark.parametrize("family", ["llama", "deepseek_v32"])
def test_indexers_train_in_fp32_beside_lora_and_the_result_opens(family, tmp_path, monkeypatch):
    save_with_tokenizer(tiny(family).bfloat16(), tmp_path / "base")
    (tmp_path / "text.txt").write_text(" ".join(str(n**3) for n in range(400)))
    monkeypatch.setattr(picture, "draw", lambda path, report: path.touch())
    monkeypatch.setattr(transformers.PreTrainedModel, "float", lambda model: model)  # as on a GPU
    dtypes, step = set(), stages.StageTrainer.training_step

    def noting(trainer, model, *arguments):
        trained = hf.indexers_of(model).parameters()
        dtypes.update((model.lm_head.weight.dtype, p.dtype) for p in trained)
        return step(trainer, model, *arguments)

    monkeypatch.setattr(stages.StageTrainer, "training_step", noting)
    sizes = {"tokens": 64, "context": 64, "topk": 8, "eval_sequences": 1, "lora": 2}
    paths = (tmp_path / name for name in ("base", "text.txt", "out"))
    hf.convert(*paths, warmup_steps=3, tune_steps=2, **sizes)
    assert dtypes == {(torch.bfloat16, torch.float32)}
    model = hf.from_pretrained(tmp_path / "out").to("cuda" if torch.cuda.is_available() else "cpu")
    assert model(random_tokens().to(model.device)).logits.isfinite().all()
