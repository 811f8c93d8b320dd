"""The drop-in for Megatron-Core's DSAttention."""

from typing import Any

import torch
from megatron.core.transformer.experimental_attention_variant import dsa, dsa_layout, dsa_masking
from torch import Tensor

from ..nn._candidates import Candidates, Mask
from ..nn._config import SelectionConfig
from ..nn._step import Index, Indexing, Operands, Selection, sparse_step
from ..nn._training import Teacher, indexer_loss
from . import _sharing
from ._context import Context
from ._errors import refusal
from ._masks import document_bounds, visible_keys


class DSAttention(dsa.DSAttention):
    """Megatron-Core's layer, with nothing of size Sq×Sk in it.

    The constructor, the indexer and the state dict are inherited, and the loss goes to Megatron's
    own logger and scaler.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        attention_mask: Tensor | None,
        x: Tensor,
        qr: Tensor,
        position_ids: Tensor | None = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        up_v_weight: Tensor | None = None,
    ) -> Tensor:
        """query, key and value are [S,B,H,D], or packed [S,H,D]. The result is [S,B,H·Dv].

        Absorbed MLA passes `up_v_weight` in place of `value`. `position_ids` is unused: they may
        restart within a sequence, and so do not say which keys a query sees.
        """
        config, packed, absorbed = self.config, packed_seq_params, value is None
        q, k = _batch_first(query, "query"), _batch_first(key, "key")
        v = k if value is None else _batch_first(value, "value")
        tp, cp = (getattr(self.pg_collection, name, None) for name in ("tp", "cp"))
        bounds = document_bounds(packed)
        context = Context(cp, q.shape[1], bounds, q.device)
        self._check_values(k, value, up_v_weight)
        self._check_layout(q, k, v, x, tp, context)
        if attention_bias is not None:
            raise refusal("attention_bias")
        visible = visible_keys(q, attn_mask_type, attention_mask, packed, bounds, context)
        ranks = tp if tp is not None and tp.size() > 1 else None
        k, v = (context.gather(k),) * 2 if absorbed else (context.gather(k), context.gather(v))

        coefficient = config.dsa_indexer_loss_coeff or 0
        learns = self.training and torch.is_grad_enabled() and coefficient > 0
        carrier, indexing, shared = config if packed is None else packed, None, None
        if self.skip_topk:
            shared = Selection(_sharing.fetch(carrier, self.source_layer, self.layer_number))
        else:
            indexing = Indexing(
                lambda keys_only: self._index(x, qr, packed, context),
                grad_mode=torch.enable_grad if learns else torch.no_grad,
                is_wanted=True,
                always_selects=True,
                ranks=ranks,
            )
        scale, value_dim = self.softmax_scale, config.kv_lora_rank if absorbed else None
        operands = Operands(q, k, v, scale, value_dim=value_dim)
        selecting, relu = SelectionConfig(topk=self.index_topk), config.dsa_indexer_scoring_relu
        candidates = Candidates(selecting, k.shape[1], *visible, relu=relu)
        out, lse, index, selection = sparse_step(operands, candidates, indexing, shared)
        assert selection is not None
        if self.index_share and not self.skip_topk:
            _sharing.publish(carrier, self.layer_number, selection.indices)

        if up_v_weight is not None:
            out = torch.einsum("bshc,hdc->bshd", out, up_v_weight.to(out))
        out = out.transpose(0, 1).contiguous().flatten(2)

        if learns and index is not None:
            real = dsa_masking.extract_query_valid_rows_from_packed_seq_params(
                packed, b=q.shape[0], sq=q.shape[1], device=q.device
            )
            ranges = visible.key_range if real is None else visible.of_rows(real)
            is_sparse = config.dsa_indexer_use_sparse_loss
            teacher = Teacher(q, k, scale, lse if is_sparse else None, ranks, absorbed)
            mask = Mask(ranges, selection.indices if is_sparse else None)
            loss = indexer_loss(index, teacher, candidates, mask, "sum", by_rows=True)
            if not config.calculate_per_token_loss:
                loss = loss / _rows_in_the_mean(q, real, context)
            out = self._with_loss(out, coefficient * loss, cp if context.size > 1 else None)
        return out.squeeze(1) if x.dim() == 2 else out

    def _index(self, x: Tensor, qr: Tensor, packed: Any, context: Context) -> Index:
        projected = self.indexer.forward_before_topk(x.detach(), qr.detach(), packed)
        q, k, w = (t.transpose(0, 1) for t in projected)
        return q, context.gather(k), w

    def _with_loss(self, out: Tensor, loss: Tensor, cp: Any) -> Tensor:
        """Logs the loss, and makes the output's backward pass run the loss's too."""
        across_ranks = "reduce_group" if self.config.calculate_per_token_loss else "avg_group"
        dsa.DSAIndexerLossLoggingHelper.save_loss_to_tracker(
            loss, self.layer_number, self.config.num_layers, **{across_ranks: cp}
        )
        return dsa.DSAIndexerLossAutoScaler.apply(out, loss)

    def _check_values(self, k: Tensor, value: Tensor | None, up_v_weight: Tensor | None) -> None:
        if (value is None) == (up_v_weight is None):
            raise ValueError(
                "fulmen.megatron: one of value and up_v_weight should be given, got "
                + ("neither" if value is None else "both")
            )
        if value is None:
            latent = [1, self.config.kv_lora_rank + self.config.qk_pos_emb_head_dim]
            if list(k.shape[2:]) != latent:
                raise ValueError(
                    "fulmen.megatron: with up_v_weight, key should be one head of kv_lora_rank + "
                    f"qk_pos_emb_head_dim channels, {latent}, got {list(k.shape[2:])}"
                )

    def _check_layout(
        self, q: Tensor, k: Tensor, v: Tensor, x: Tensor, tp: Any, context: Context
    ) -> None:
        if context.size > 1 and self.cp_comm_type != "allgather":
            raise refusal(f"context parallelism with cp_comm_type={self.cp_comm_type!r}")
        pieces = tp.size() if self.config.sequence_parallel and tp is not None else 1
        rows, tokens = q.shape[1], x.shape[0] * pieces
        if pieces > 1 and rows == x.shape[0]:
            raise refusal("a query that is still split by sequence_parallel")
        if rows != tokens:
            raise ValueError(f"fulmen.megatron: query should have x's {tokens} rows, got {rows}")
        for keys in (k.shape[1], v.shape[1]):
            if keys not in (rows, context.length):
                raise refusal(f"a key cache or cross-attention ({keys} keys for {rows} queries)")


def _batch_first(tensor: Tensor, name: str) -> Tensor:
    return dsa_layout.ensure_sbhd(tensor, name)[0].transpose(0, 1)


def _rows_in_the_mean(q: Tensor, real: Tensor | None, context: Context) -> Tensor | int:
    """The ranks' losses are averaged, so each divides by their average number of real rows."""
    if real is None:
        return max(q.shape[0] * q.shape[1], 1)
    return context.average(real.sum()).clamp_min(1 / context.size)
