"""Each private name of another library that fulmen.hf uses still does what it is used for."""

import re
from pathlib import Path

import accelerate
import peft
import transformers
from fulmen import hf
from fulmen._format import folders
from fulmen.hf import _compat
from tiny_models import tiny


def test_the_attention_implementation():
    model = tiny("llama")
    assert _compat.attention_of(model.config) == "sdpa"
    _compat.set_attention_of(model.config, "eager")
    assert model(model.dummy_inputs["input_ids"], output_attentions=True).attentions
    assert _compat.uses_attention_interface(model)
    assert not _compat.uses_attention_interface(tiny("bloom"))


def test_adapters():
    model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=["o_proj"]))
    with model.disable_adapter():
        assert _compat.are_adapters_disabled(model)
    assert not _compat.are_adapters_disabled(model)
    assert not _compat.has_injected_adapters(model := tiny("llama"))
    model.add_adapter(peft.LoraConfig(target_modules=["o_proj"]))
    assert _compat.has_injected_adapters(model)


def test_accelerates_hooks():
    model = tiny("llama")
    assert not _compat.is_hooked(model.lm_head)
    accelerate.cpu_offload(model, "cpu")
    assert _compat.is_hooked(model.lm_head) and _compat.is_offloaded(model.lm_head)


def test_files(tmp_path):
    tiny("llama").save_pretrained(tmp_path, variant="mine")
    assert folders.optional_file(str(tmp_path), "absent.json", {}) is None
    files = _compat.weight_files(str(tmp_path), {"variant": "mine"}, {})
    assert files == [str(tmp_path / "model.mine.safetensors")]


def test_methods_and_sharding():
    """test_sharded_models.py runs those for sharded models."""
    assert callable(getattr(transformers.Trainer, _compat.CLIP_GRADIENTS))
    assert callable(getattr(transformers.GenerationMixin, _compat.PREFILL))
    assert callable(transformers.Trainer._mixed_mesh_grad_norm)
    assert callable(getattr(transformers.PreTrainedModel, _compat.FROM_CONFIG))
    assert tiny("llama")._tp_size is None and _compat.tensor_parallel_size(tiny("llama")) == 1


def test_the_methods_that_convert_overrides():
    from fulmen.hf._conversion.sharded import ShardedTrainer

    names = {name for name in vars(ShardedTrainer) if re.match("_[a-z]", name)}
    assert len(names) == 4 and names <= set(vars(transformers.Trainer))


def test_no_other_file_uses_them():
    private = set(re.findall(r'(?<=[."(])_[a-z]\w+', Path(_compat.__file__).read_text()))
    for path in set(Path(hf.__file__).parent.rglob("*.py")) - {Path(_compat.__file__)}:
        assert not private & set(re.findall(r'(?<=[."(])_[a-z]\w+', path.read_text())), path
