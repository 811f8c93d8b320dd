"""Each causal model type of transformers is right with indexers, or attach() refuses it."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from fulmen import hf
from small_models import small, small_config
from tiny_models import random_tokens
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

PAGE = Path(__file__).parents[3] / "docs" / "families.md"
TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LENGTH, SHORTER = 22, 13


def assert_close(actual, expected, what):
    error, size = (actual - expected).abs().max(), expected.abs().max()
    assert error <= 2e-4 * size, f"{what}: off by {error / size:.2g}"


def listed():
    """What the manual says of each type."""
    rows = re.findall(
        r"^\| (.+?) \| (`.+`) \|$", PAGE.read_text("utf-8").partition("|---|")[2], re.MULTILINE
    )
    return {name: verdict for verdict, names in rows for name in re.findall(r"`(.+?)`", names)}


def refusal_of(model):
    try:
        hf._families.family_of(model)
    except ValueError as error:
        with pytest.raises(ValueError, match=f"{type(model).__name__}, .* is not supported"):
            hf.attach(model)
        return (
            "refused: " + re.search(r", (?:which has|whose) (.*?)( \(.*\))?, is not", str(error))[1]
        )
    return None


@torch.no_grad()
def check(model):
    ids = random_tokens(2, LENGTH)
    stock = model(ids, use_cache=False).logits
    is_own = not hf._families.family_of(model).makes_indexers
    # Few heads would tie at a score of 0, and rounding would then choose.
    few = {"num_heads": 16, "topk": 6, "block_size": 2, "keep_first": 0, "keep_last": 2}
    indexers = hf.attach(model, **{} if is_own else few | {"topk": LENGTH}, stage="sparse")
    assert_close(model(ids, use_cache=False).logits, stock, "the stock logits")
    if not is_own:
        indexers.topk = few["topk"]
    whole = model(ids, use_cache=False).logits
    assert is_own or not torch.allclose(whole, stock, rtol=0, atol=1e-3 * stock.abs().max())

    cache, steps = None, []
    for places in torch.arange(LENGTH).split([10, 9, 1, 1, 1]):
        output = model(
            ids[:, places], position_ids=places.expand(2, -1), cache=cache, use_cache=True
        )
        cache, steps = output.past_key_values, [*steps, output.logits]
    assert_close(torch.cat(steps, 1), whole, "in chunks")

    mask = torch.ones_like(ids)
    mask[1, : LENGTH - SHORTER] = 0
    padded = torch.stack([ids[0], ids[1].roll(LENGTH - SHORTER)]) * mask
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    for chunk in (LENGTH, 7):  # the first chunk of 7 has only padding in one row
        with mock.patch.multiple(
            hf._long_prompts, CHUNK_VALUES=0, CHUNK_TOKENS=0, SHORTEST_CHUNK=chunk
        ):
            rollout = model.generate(
                padded, attention_mask=mask, do_sample=False, eos_token_id=None, **options
            )
        alone = model(rollout.sequences[1:, LENGTH - SHORTER : -1], use_cache=False).logits[0, -2:]
        assert_close(rollout.logits[0][0], whole[0, -1], f"beside padding, by {chunk}")
        assert_close(torch.stack(rollout.logits)[:, 1], alone, f"padded, by {chunk}")

    packed = torch.cat([ids[1, :SHORTER], ids[0]])[None]
    positions = torch.cat([torch.arange(SHORTER), torch.arange(LENGTH)])[None]
    if indexers.family.takes_packing:
        logits = model(packed, position_ids=positions).logits[0]
        assert_close(logits, torch.cat([whole[1, :SHORTER], whole[0]]), "packed")
    return "its own indexers" if is_own else "new indexers"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", TYPES)
def test_it_is_right_or_refused_as_the_manual_says(model_type):
    verdict = refusal_of(small(model_type, "meta")) or check(small(model_type))
    if os.environ.get("EXPECTTEST_ACCEPT"):
        write_table(listed() | {model_type: verdict})
    assert listed().get(model_type) == verdict


def write_table(verdicts):
    rows = [
        f"| {verdict} | {', '.join(f'`{n}`' for n in TYPES if verdicts.get(n) == verdict)} |\n"
        for verdict in sorted(set(verdicts.values()))
    ]
    head = PAGE.read_text("utf-8").partition("|---|---|\n")
    PAGE.write_text(head[0] + head[1] + "".join(rows), "utf-8")


def test_gemma_4_with_shared_keys_is_refused():
    kind = transformers.Gemma4TextConfig
    config = small_config(kind, {"num_kv_shared_layers": 2, "layer_types": ["full_attention"] * 4})
    assert (
        refusal_of(transformers.Gemma4ForCausalLM(config))
        == "refused: layers that share their keys"
    )


def test_the_usual_families_are_right():
    usual = "llama qwen2 qwen3 qwen3_moe mistral gemma3 gemma3_text phi phi3 gpt2 gpt_neox lfm2"
    assert {listed()[name] for name in usual.split()} == {"new indexers"}
    assert sorted(listed()) == TYPES
