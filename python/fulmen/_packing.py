"""Finds the documents in a batch of packed rows."""

import torch
from torch import Tensor


def document_bounds(
    position_ids: Tensor | None, document_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Where each token's document starts and ends, [B,S] each."""
    if position_ids is not None:
        ids = position_ids
        is_first = (ids[..., 1:] == 0) | (ids[..., 1:] < ids[..., :-1])
    else:
        assert document_ids is not None
        ids = document_ids
        is_first = ids[..., 1:] != ids[..., :-1]
    length = ids.shape[-1]
    token, edge = torch.arange(length, device=ids.device), torch.ones_like(ids[..., :1]).bool()
    start = token.where(torch.cat([edge, is_first], -1), 0).cummax(-1).values
    end = (token + 1).where(torch.cat([is_first, edge], -1), length)
    return start, end.flip(-1).cummin(-1).values.flip(-1)
