from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._docs import fill_in
from .._groups import Group, name_of, size_of
from .._library import ops
from .._matmul import addmm, matmul, matmul_all_reduce

_linear = ops._linear.default


def _on_tokens(layer: Callable[[Tensor], Tensor], nested: Any) -> Tensor:
    """Runs a layer once, on all of a nested tensor's tokens."""
    if nested.layout != torch.jagged:
        rows = [each.flatten(0, -2) for each in nested.unbind()]
        outs = layer(torch.cat(rows)).split([len(each) for each in rows])
        shaped = [
            out.unflatten(0, x.shape[:-1]) for out, x in zip(outs, nested.unbind(), strict=True)
        ]
        return torch.nested.as_nested_tensor(shaped)
    return torch.nested.nested_tensor_from_jagged(
        layer(nested.values()),
        nested.offsets(),
        nested.lengths(),
        jagged_dim=nested._ragged_idx,
        min_seqlen=nested._maybe_min_seqlen,
        max_seqlen=nested._maybe_max_seqlen,
    )


class Linear(nn.Linear):
    """`torch.nn.Linear` on fulmen's products, with the same arguments and state dict.

    It takes nested tensors too, and hands sparse ones to PyTorch.

    Example:
        >>> layer = fulmen.nn.Linear(8, 4)
        >>> layer.load_state_dict(torch.nn.Linear(8, 4).state_dict())
        <All keys matched successfully>
    """

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor):  # and no proxy of torch.fx
            if input.is_nested:
                return _on_tokens(self.forward, input)
            if input.layout != torch.strided:
                return super().forward(input)
        return _linear(input, self.weight, self.bias)


class WideLinear(nn.Linear):
    """A linear layer whose result is never rounded to 16 bits, under autocast either."""

    def forward(self, input: Tensor) -> Tensor:
        device, weight, bias = input.device.type, self.weight, self.bias
        if not input.is_meta and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return WideLinear.forward(self, input)
        wide = torch.promote_types(torch.promote_types(input.dtype, weight.dtype), torch.float32)
        if not input.dtype == weight.dtype != wide:
            return _linear(input.to(wide), weight.to(wide), None if bias is None else bias.to(wide))
        if bias is None:
            return matmul(input, weight.T, out_dtype=wide)
        return addmm(bias, input, weight.T, out_dtype=wide)


@fill_in
class RowParallelLinear(nn.Module):
    """A linear layer whose input features are sharded over the ranks of a group.

    Every rank holds the whole bias, and gets the whole output. The guide to several devices has an
    example.

    Args:
        in_features: This rank's share of the input features. Shares may differ, and may be 0.
        out_features: The width of the output.
        bias: Whether there is a bias. It starts as 0, so that the ranks agree.
        {group}
        device: The parameters' device.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group: Group = None,
        reduce_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.group, self.reduce_dtype = name_of(group, "group"), reduce_dtype
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        self.weight = nn.Parameter(torch.empty(out_features, in_features, **like))
        self.bias = nn.Parameter(torch.empty(out_features, **like)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As torch.nn.Linear would over equal shares. The bias is 0, so that the ranks agree."""
        ranks = size_of(self.group) if torch.distributed.is_initialized() else 1
        bound = max(self.in_features * ranks, 1) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return _on_tokens(self.forward, input)
        out = matmul_all_reduce(
            input, self.weight.T, group=self.group, reduce_dtype=self.reduce_dtype
        )
        # After the sum: every rank's copy of the bias then gets its gradient, and they stay equal.
        return out if self.bias is None else (out + self.bias).to(out.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"
