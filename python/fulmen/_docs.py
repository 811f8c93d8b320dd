"""The descriptions of arguments that several functions share, each written once."""

import inspect
import re
import textwrap
from typing import TypeVar

T = TypeVar("T")

SHARED = {
    "index": """
        q: The indexer's queries, `[B, Sq, H, D]`, in bf16, fp16, fp32 or fp64. `D` is at most
            8192. Any strides work.
        k: The indexer's keys, `[B, Sk, D]`, in `q`'s dtype.
        w: The weight of each head, `[B, Sq, H]`, in `q`'s dtype or fp32. It may be negative.""",
    "ranges": """
        key_range: Each query sees the keys `start <= s < end` of its row. It is int32 or int64,
            `[Sq, 2]` or `[B, Sq, 2]`, where `B` or `Sq` may be 1, and is clamped to `[0, Sk]`.
            `fulmen.key_ranges` builds one. Give this or `causal`, but not both.
        causal: If true, query `t` sees the keys `s <= t + Sk - Sq`, as in FlashAttention. If
            false, it sees every key. With no mask at all the call is causal, which is an error
            when there are fewer keys than queries.""",
    "indices": """
        indices: The keys that each query sees, int32 or int64 `[B, Sq, K]`. A value outside
            `[0, Sk)` is an empty slot, and a repeated one counts once for each slot. `key_range`
            or `causal=True` masks them too. `Sk` and `K` are each at most 2^30.""",
    "blocks": """
        block_size: An index `b` stands for this many keys, from `block_start + b * block_size`
            on. A block may reach past a query's last key, so listed blocks need `key_range` or
            `causal`.
        block_start: Where each query's first block begins, `[Sq]` or `[B, Sq]`. It is 0 by
            default and may be negative. Keys before it are unseen. If each row gets its
            document's first key, padding and packing change no selection.""",
    "pages": """
        page_table: For inference, `[B, P]`. The keys are then pools `[pages, page_size, ...]`,
            and sequence `b` has the keys `k[page_table[b]]`, fewer than 2^31. Masks and indices
            count those. A page number outside the pool holds no keys, and unused parts of the
            pool may hold anything. It needs `seqused_k` or `key_range`. Autocast never casts a
            pool; the queries take its dtype.
        seqused_k: How many keys each sequence has, `[B]`. `causal` aligns to them.
        cu_seqlens_q: With `page_table`, the offsets `[B + 1]` of queries that are packed into one
            row, so that one call can mix prompts and decoding steps.""",
    "relu": """
        relu: If false, the score is `sum_h w * (q . k)`, as in MiniMax-M3.""",
    "max_keys": """
        max_keys: A promise that no `key_range` is longer. It changes no result, and on CUDA it
            saves packed input many launches. A broken promise is an error, which on a GPU is a
            device-side assertion.""",
    "reduction": """
        reduction: `"mean"` over the queries that see a key, `"sum"`, or `"none"` for `[B, Sq]`.
            The first two compute the gradients in the forward pass, so the backward pass only
            scales them. `"none"` computes the rows again in the backward pass.
        row_weight: A weight for each query's loss, `[B, Sq]`, which gets no gradient. `"mean"`
            then divides by the weights of the queries that see a key.""",
    "keep": """
        topk: How many keys, or blocks, each query selects. It may exceed `Sk` by at most 65,536.
        keep_first: So many of a query's first candidates are always selected.
        keep_last: So many of its last candidates are always selected. Together with
            `keep_first` this is at most `topk`.""",
    "attention": """
        q: The queries, `[B, Sq, Ha, Da]`, in bf16, fp16, fp32 or fp64.
        k: The keys, `[B, Sk, Hkv, Da]`, in the same dtype. `Hkv` divides `Ha`.
        v: The values, `[B, Sk, Hkv, Dv]`. They may be a view of `k`.
        scale: The factor of `q . k`. It has no default, because `Da ** -0.5` is wrong for
            absorbed MLA and for YaRN.
        sink: One more logit in each head's denominator, with no value, `[Ha]`.
        value_dim: Uses only so many of `v`'s first channels. For absorbed MLA, pass the latent
            as both `k` and `v` with it. The backward pass then needs one buffer, and half as many
            atomics as with a slice.""",
    "attention_results": """
        out: `[B, Sq, Ha, Dv]`. It is 0 for a query that sees no key, and NaN if all of its
            logits are -inf.
        lse: The log-sum-exp of the logits and the sink, `[B, Ha, Sq]`, in fp32 or fp64. For a
            query that sees no key it is the sink, or -inf.""",
    "product": """
        a: The left operand, in bf16, fp16, fp32 or fp64, with any strides.
        b: The right operand, in the same dtype. Shapes broadcast as in `torch.matmul`. Any size
            may be 0, but unequal inner sizes are always an error.
        out_dtype: `torch.float32` leaves a product of 16-bit operands unrounded.""",
    "group": """
        group: A process group, a one-dimensional device mesh, or a group's name. The default is
            every rank.
        reduce_dtype: `torch.float32` sums the ranks' products before they are rounded.""",
}


def fill_in(documented: T, **more: str) -> T:
    """Replaces each line `{name}` of a docstring with that description."""

    def described(line: re.Match[str]) -> str:
        return textwrap.indent(inspect.cleandoc((SHARED | more)[line[2]]), line[1])

    documented.__doc__ = re.sub(r"^( *)\{(\w+)\}$", described, documented.__doc__ or "", flags=re.M)
    return documented
