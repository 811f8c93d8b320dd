"""Keeps packed documents apart in the convolutions and recurrences between attention layers."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from .._inputs.call import CALL, ModelCall, argument_names

PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def recurrent_layers(decoder: nn.Module) -> list[nn.Module]:
    """Each of transformers' recurrent layers begins with a short convolution."""
    return [m for m in decoder.modules() if any(isinstance(c, nn.Conv1d) for c in m.children())]


class ByDocument:
    """Stands in for such a layer's forward, and runs it on one document at a time."""

    def __init__(self, module: nn.Module) -> None:
        self.forward = module.forward
        self.names = argument_names(module)

    def __call__(self, *args: Any, **options: Any) -> Any:
        call: ModelCall | None = options.get(CALL)
        if call is None or call.padding.is_packed is None or torch.compiler.is_compiling():
            return self.forward(*args, **options)
        given = dict(zip(self.names, args, strict=False)) | options
        x, mask = given.pop(self.names[0]), given.pop("attention_mask", None)
        # No call may go on from packed documents, so their state is not kept.
        given = {k: v for k, v in given.items() if k not in PACKING and not isinstance(v, Cache)}
        rows = []
        assert call.padding.key_range is not None
        for row, starts in enumerate(call.padding.key_range[..., 0]):
            bounds = [0, *(starts.diff().nonzero()[:, 0] + 1).tolist(), call.length]
            parts: list[Tensor] = []
            for start, end in pairwise(bounds):
                part = slice(row, row + 1), slice(start, end)
                own = {} if mask is None else {"attention_mask": mask[:, -call.length :][part]}
                parts.append(self.forward(x[part], **given, **own))
            rows.append(torch.cat(parts, 1))
        return torch.cat(rows)
