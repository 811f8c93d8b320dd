"""fulmen.hf on models that transformers shards, against one process."""

import tempfile

import fulmen
import pytest
import torch
import torch.distributed as dist
import transformers
from fulmen import hf
from support import assert_close, indexer_inputs, run_with_gradients, teacher_inputs
from tiny_models import random_tokens, tiny
from torch.distributed.tensor import DTensor

pytestmark = [pytest.mark.backends("cpu", "cuda"), pytest.mark.usefixtures("backend")]
CLOSE = {"rtol": 1e-3, "atol": 2e-5}
SIXES = {"hidden_size": 36, "num_attention_heads": 6, "intermediate_size": 36, "vocab_size": 258}
CHANGES = {
    "llama": SIXES | {"num_key_value_heads": 6},
    "deepseek_v32": SIXES | {"num_key_value_heads": 6, "mlp_layer_types": ["dense"] * 2},
}


def both(family, **sharding):
    """One process's model and a sharded one, with the same indexers."""
    whole, folder = tiny(family, **CHANGES[family]), [tempfile.mkdtemp()]
    dist.broadcast_object_list(folder)
    whole.save_pretrained(folder[0])
    dist.barrier()
    config = transformers.distributed.DistributedConfig(**sharding)
    sharded = type(whole).from_pretrained(folder[0], distributed_config=config)
    torch.manual_seed(dist.get_rank())  # attach() makes the ranks agree
    hf.attach(sharded, topk=5).save(f"{folder[0]}/indexers")
    dist.barrier()
    hf.load(whole, f"{folder[0]}/indexers")
    return whole, sharded


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return {n: g.full_tensor() if isinstance(g, DTensor) else g for n, g in found.items()}


def step(model, stage, ids):
    indexers = hf.indexers_of(model)
    indexers.stage = stage
    model.train()(ids, attention_mask=(ids > 0).long(), labels=ids, use_cache=False).loss.backward()
    return indexers.loss, gradients(model)


@pytest.mark.ranks(2, 3, whole_world=True)
@pytest.mark.parametrize("family", CHANGES)
def test_tensor_parallelism_gives_one_processs_gradients(group, family):
    whole, sharded = both(family, tp_size=group.size())
    ids = random_tokens()
    ids[1, :4] = 0
    for stage in ("warmup", "sparse"):
        assert_close(step(sharded, stage, ids), step(whole, stage, ids), **CLOSE)


@pytest.mark.ranks(2, 3, whole_world=True)
def test_fsdp_averages_a_models_own_indexers(group):
    whole, sharded = both("deepseek_v32", fsdp_size=group.size())
    ids = random_tokens(group.size())
    for stage in ("warmup", "sparse"):
        own = step(sharded, stage, ids[group.rank(), None])[1]
        assert_close(own, step(whole, stage, ids)[1], **CLOSE)
    for model, own in [(whole, ids), (sharded, ids[group.rank(), None])]:
        model(own, use_cache=False)
        hf.indexers_of(model).loss.backward()
    assert_close(gradients(sharded), gradients(whole), **CLOSE)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("latent", [False, True])
def test_the_dense_loss_by_rows(group, latent):
    inputs, teacher = (
        indexer_inputs(2, 11, 11, 3, 4),
        teacher_inputs(2, 11, 11, 6, 1 if latent else 6, 5),
    )
    lse, ranges = torch.randn(2, 6, 11), fulmen.key_ranges(11, window=4, query_offset=-1)
    own = [t.chunk(group.size(), 2)[group.rank() * (t.shape[2] > 1)] for t in teacher]
    options = {"attn_scale": 0.4, "key_range": ranges}
    sharded = {"head_group": group, "attn_k_is_replicated": latent}
    sharded["attn_lse"] = lse.chunk(group.size(), 1)[group.rank()]
    by_rows = fulmen.distributed.indexer_kl_loss_by_rows
    assert_close(
        run_with_gradients(by_rows, [*inputs, *own], options | sharded, 3),
        run_with_gradients(
            fulmen.indexer_kl_loss, [*inputs, *teacher], options | {"attn_lse": lse}, 3
        ),
    )
