"""The sparse attention layer: project, append to the cache, select, attend; then train."""

import json
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._docs import fill_in
from .._groups import Group, name_of
from .._ranges import count_nonempty_rows
from ..distributed import ContextParallel
from ._cache import SparseCache
from ._candidates import Candidates, Mask
from ._compiled_gradients import when_compiled
from ._config import SelectionConfig, check_stage, described
from ._data_parallel import show_to_running_fsdp
from ._kept_losses import KeptLosses
from ._output import SparseAttentionOutput
from ._step import Index, Indexing, Operands, Selection, mask_of, sparse_step
from ._training import Teacher, indexer_loss, recall_sum

SAVED_BYTES = 256  # torch.distributed.checkpoint loads a tensor into one of the same shape


def _setting(name: str) -> Any:
    def change(layer: "SparseAttention", value: int) -> None:
        layer._config = replace(layer._config, **{name: value})

    return property(lambda layer: getattr(layer._config, name), change)


class SparseAttention(nn.Module):
    """An attention layer that selects its keys with an indexer, and trains that indexer.

    The output's gradient never reaches the indexer, and the loss's never reaches the model. The
    stage and the selection's settings are attributes that you may set between calls. The state
    dict holds them in `_extra_state`, as 256 bytes of JSON in a uint8 tensor.

    Args:
        indexer: A `LightningIndexer`. A layer that is given another layer's indices may have None,
            and then has no loss.
        stage: `"dense"` attends to every visible key, and leaves the indexer idle. `"warmup"` also
            computes the loss over those keys. `"sparse"` attends to the selected keys, and computes
            the loss over them.
        head_group: A process group over which attention's heads are sharded.
        {settings}

    Raises:
        ValueError: If a setting is of the wrong type or out of range.

    Example:
        >>> indexer = fulmen.nn.LightningIndexer(64, 4, 32)
        >>> layer = fulmen.nn.SparseAttention(indexer, topk=4, stage="sparse")
        >>> q, k, v = torch.randn(3, 1, 10, 2, 8)
        >>> result = layer(torch.randn(1, 10, 64), q, k, v, scale=0.35)
        >>> result.out.shape, result.indices.shape, result.loss.requires_grad
        (torch.Size([1, 10, 2, 8]), torch.Size([1, 10, 4]), True)
    """

    topk, block_size, tail = _setting("topk"), _setting("block_size"), _setting("tail")
    keep_first, keep_last = _setting("keep_first"), _setting("keep_last")

    def __init__(
        self,
        indexer: nn.Module | None,
        topk: int,
        *,
        stage: str = "warmup",
        head_group: Group = None,
        keep_first: int = 0,
        keep_last: int = 0,
        block_size: int = 1,
        tail: int = 0,
    ) -> None:
        super().__init__()
        self.stage = stage
        self._config = SelectionConfig(
            topk=topk, keep_first=keep_first, keep_last=keep_last, block_size=block_size, tail=tail
        )
        self.indexer, self.head_group = indexer, name_of(head_group, "head_group")
        self._kept: KeptLosses | None = None  # from the first collect_losses on

    @property
    def stage(self) -> str:
        return self._stage

    @stage.setter
    def stage(self, stage: str) -> None:
        self._stage = check_stage("SparseAttention", stage)

    @fill_in
    def forward(
        self,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        sink: Tensor | None = None,
        key_range: Tensor | None = None,
        indices: Tensor | None = None,
        q_input: Tensor | None = None,
        positions: Tensor | None = None,
        rope: tuple[Tensor, Tensor] | None = None,
        with_recall: bool = False,
        context: ContextParallel | None = None,
        max_keys: int | None = None,
        value_dim: int | None = None,
        cache: SparseCache | None = None,
        with_loss: bool = True,
        reduction: str = "mean",
    ) -> SparseAttentionOutput:
        """Selects, attends, and computes the indexer's loss.

        Args:
            x: The layer's input, `[B, S, hidden_size]`, which goes to the indexer.
            {attention}
            key_range: The keys that each query sees, as in the operators. The default is causal.
                With a cache it counts from the first cached key.
            indices: Token numbers `[B, Sq, K]` that replace the selection, for a replay or from a
                layer that shares its indexer. Only a `key_range` masks them.
            q_input: Goes to the indexer.
            positions: Go to the indexer. With a cache they default to those after its tokens.
            rope: Goes to the indexer, in place of `positions`.
            with_recall: Also measures the share of dense attention that falls on the selected keys.
                In the sparse stage that costs the logits of dense attention.
            context: Shards the sequence over several ranks. Every tensor is then this rank's shard,
                while the loss and the recall are the whole sequence's. It takes no cache.
            {max_keys}
            cache: For decoding. The tensors are then the new tokens', and there is no loss.
            with_loss: If false, no teacher runs. A teacher has the sink in its denominators.
            reduction: The loss's, as in `indexer_kl_loss`.

        Returns:
            Attention's result, the selection and the loss.
        """
        stage, new_tokens = self._stage, k.shape[1]
        selects = indices is None and (stage == "sparse" or with_recall)
        learns = with_loss and cache is None and stage != "dense" and self.indexer is not None
        projects = self.indexer is not None and (selects or learns or cache is not None)
        self._check(x if projects else None, k, selects, cache, context, reduction)

        given_range = key_range
        if context is not None:
            k, v = (context.gather(k),) * 2 if v is k else (context.gather(k), context.gather(v))
            key_range = context.key_ranges(device=q.device) if key_range is None else key_range
        if positions is None and rope is None and context is not None:
            positions = context.positions(q.device)
        if positions is None and rope is None and cache is not None:
            positions = torch.arange(new_tokens, device=q.device) + cache.position
        if cache is not None:
            k, v = cache.extended(self, k, v, projects)

        def project(keys_only: bool) -> Index:
            return self._project(x, q_input, positions, rope, context)

        # Reentrant checkpointing turns gradients off, though the indexer's graph is not its own.
        trains = learns and (torch.is_grad_enabled() or self._collects_gradients())
        grad_mode = torch.enable_grad if trains else torch.no_grad
        indexing = Indexing(project, cache, grad_mode, is_wanted=True, always_selects=selects)
        attended = given_range if indices is not None and stage == "sparse" else key_range
        operands = Operands(q, k, v, scale, attended, sink, value_dim)
        candidates = Candidates(self._config, k.shape[1], key_range, max_keys)
        given = None if indices is None else Selection(indices, is_tokens=True)
        out, lse, index, selection = sparse_step(
            operands, candidates, indexing if projects else None, given, stage == "sparse"
        )
        if cache is not None:
            cache.position += new_tokens
        selected = None if selection is None else mask_of(operands, candidates, selection)

        loss = loss_rows = recall = recall_rows = None
        if learns and index is not None:
            mask = selected if stage == "sparse" and selected is not None else Mask(key_range)
            teacher = Teacher(q, k, scale, lse, self.head_group)
            # A query that sees a key selects one, so only given indices need to be read.
            listed = None if indices is None else mask.indices
            rows = count_nonempty_rows(q, k.shape[1], listed, attended)
            with grad_mode():
                loss, loss_rows = _loss(index, teacher, candidates, mask, rows, reduction, context)
            if trains:
                show_to_running_fsdp(loss)
        if with_recall and selected is not None:
            is_dense = stage != "sparse" and sink is None  # a sink hides the keys' part of the lse
            dense = Teacher(q, k, scale, lse if is_dense else None, self.head_group)
            total, recall_rows = recall_sum(dense, sink, key_range, selected)
            if context is not None:
                total, recall_rows = context.totals(total, recall_rows)
            recall = total / recall_rows
        parameters = when_compiled(self.parameters()) if trains else None
        result = SparseAttentionOutput(
            out, lse, selected, loss, loss_rows, recall, recall_rows, parameters
        )
        if learns and self._kept is not None:
            self._kept.add(result, trains)
        return result

    def _check(
        self,
        x: Tensor | None,
        k: Tensor,
        selects: bool,
        cache: SparseCache | None,
        context: ContextParallel | None,
        reduction: str,
    ) -> None:
        problem = None
        if selects and self.indexer is None:
            problem = "without an indexer, indices should be given, got None"
        elif x is not None and x.shape[1] != k.shape[1]:
            problem = (
                f"the indexer needs x for each of the {k.shape[1]} keys, got {x.shape[1]} positions"
            )
        elif cache is not None and context is not None:
            problem = "a cache under context parallelism is not supported"
        elif reduction not in ("mean", "sum", "none"):
            problem = f"reduction should be 'mean', 'sum' or 'none', got {reduction!r}"
        if problem:
            raise ValueError(f"SparseAttention: {problem}")

    def _project(
        self,
        x: Tensor,
        q_input: Tensor | None,
        positions: Tensor | None,
        rope: tuple[Tensor, Tensor] | None,
        context: ContextParallel | None,
    ) -> Index:
        assert self.indexer is not None
        q_input = None if q_input is None else q_input.detach()
        rope = None if rope is None else (rope[0].detach(), rope[1].detach())
        q, k, w = self.indexer(x.detach(), q_input, positions=positions, rope=rope)
        return q, k if context is None else context.gather(k), w

    def _collects_gradients(self) -> bool:
        return self._kept is not None and self._kept.overrides_no_grad()

    def get_extra_state(self) -> Tensor:
        """As bytes of JSON, which a state dict keeps even if it is cast to bf16."""
        text = json.dumps({"stage": self._stage} | asdict(self._config)).ljust(SAVED_BYTES)
        return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if getattr(state, "is_meta", False):
            return
        try:
            saved = json.loads(bytes(round(value) for value in state.tolist()))
            self.stage, self._config = saved.pop("stage"), SelectionConfig(**saved)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"SparseAttention: the state dict's _extra_state is damaged, or is from a later "
                f"release of fulmen: {error}"
            ) from error

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """A state dict with the weights alone leaves the settings as they are."""
        settings = {prefix + "_extra_state": self.get_extra_state()}
        super()._load_from_state_dict(settings | state_dict, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": None}

    def extra_repr(self) -> str:
        settings = {"stage": self._stage} | asdict(self._config)
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def _loss(
    index: Index,
    teacher: Teacher,
    candidates: Candidates,
    mask: Mask,
    rows: Tensor,
    reduction: str,
    context: ContextParallel | None,
) -> tuple[Tensor, Tensor]:
    """And its number of rows, which like the loss is over all of a context's ranks."""
    if context is None or reduction == "none":
        return indexer_loss(index, teacher, candidates, mask, reduction), rows
    total, rows = context.totals(indexer_loss(index, teacher, candidates, mask, "sum"), rows)
    return total / rows.clamp_min(1) if reduction == "mean" else total, rows


fill_in(SparseAttention, settings=described(SelectionConfig))
