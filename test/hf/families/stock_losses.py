"""Each family's KL loss in plain PyTorch, from the stock model's own scores and attention.

Nothing here calls fulmen, or restates an indexer: the scores are caught on their way to its top-k.
"""

import inspect
import sys
from unittest import mock

import torch

TOPK_SETTINGS = ("index_topk", "token_budget", "topk_blocks")


def detached(value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, value)


def kl(mass, scores, seen):
    p = mass.detach() * seen
    p = p / p.sum(-1, keepdim=True).clamp_min(1e-30)
    log_y = scores.masked_fill(~seen, -1e30).log_softmax(-1)
    return (torch.xlogy(p, p) - p * log_y).sum(-1).mean()


def scores_of(indexer, args, options):
    """Runs the stock forward again, with gradients, and catches its scores and its selection."""
    source, caught = sys.modules[type(indexer).__module__], {}
    select, matmul = source.select_topk_indices, torch.matmul

    def catch_scores(scores, budget):
        caught["scores"], caught["selected"] = scores, select(scores, budget)
        return caught["selected"]

    def catch_product(*operands):
        caught["product"] = matmul(*operands)
        return caught["product"]

    with (
        mock.patch.object(source, "select_topk_indices", catch_scores),
        mock.patch.object(torch, "matmul", catch_product),
    ):
        inspect.unwrap(type(indexer).forward)(indexer, *detached(args), **detached(options))
    return caught


def layer_loss(indexer, caught, attention):
    """`attention` is [B,heads,S,keys]. The selected candidates count: in a warm-up, all of them."""
    scores, selected, kind = caught["scores"], caught["selected"], type(indexer).__name__
    seen = (selected[..., None] == torch.arange(scores.shape[-1])).any(-2)
    if kind.startswith("MiniMax"):
        length = attention.shape[-1]
        seen = seen.repeat_interleave(indexer.block_size, -1)[..., :length].tril()
        mass = attention.unflatten(1, (indexer.num_heads, -1)).sum(2)
        return kl(mass, caught["product"] * indexer.head_dim**-0.5, seen)
    mass = attention.sum(1)
    if kind.startswith("DeepseekV4"):
        return kl(mass[..., -scores.shape[-1] :], scores, seen)
    size = getattr(indexer, "compress_ratio", getattr(indexer, "index_kpool", 1))
    pools = torch.nn.functional.pad(mass, (0, -mass.shape[-1] % size)).unflatten(-1, (-1, size))
    return kl(pools.amax(-1) if kind.startswith("Qwen") else pools.sum(-1), scores, seen)


def stock_loss(model, ids, stage):
    """The mean over indexers. It changes the model."""
    model.set_attn_implementation("eager")
    calls, attentions = {}, {}
    for path, module in model.named_modules():
        if path.endswith(".indexer"):
            layer = model.get_submodule(path.partition(".self_attn")[0] + ".self_attn")
            module.register_forward_pre_hook(
                lambda m, *call: calls.update({m: call}), with_kwargs=True
            )
            layer.register_forward_hook(lambda _, __, out, m=module: attentions.update({m: out[1]}))
            for name in TOPK_SETTINGS:
                if stage == "warmup" and hasattr(module, name):
                    setattr(module, name, 60)
    with torch.no_grad():
        model(ids, use_cache=False)
    losses = [layer_loss(m, scores_of(m, *call), attentions[m]) for m, call in calls.items()]
    return torch.stack(losses).mean()
