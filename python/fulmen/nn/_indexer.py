from typing import Any

import torch
from torch import Tensor, nn

from .._library import ops
from .._quantize import fake_quantize
from ._linear import Linear, WideLinear
from ._projection import Rope, projection_arguments
from ._rotation import angles_at, each_angle_once, first_angles, rotate

MOST_CHANNELS, MOST_HEADS = 8192, 1024


class LightningIndexer(nn.Module):
    """Projects a layer's input to the `q`, `k` and `w` that the indexer's operators take.

    Its parameters are named as in DeepSeek-V3.2's checkpoints: `wq_b`, `wk`, `k_norm` and
    `weights_proj`. Where no gradient is wanted and nothing hooks or replaces those, one operator
    does the whole projection. On the CPU a token then has the same bits alone and in any batch.

    Args:
        hidden_size: The width of the input.
        num_heads: The number of heads, at most 1024.
        head_dim: The channels of a head, at most 8192.
        q_input_size: The width of a separate input for the queries, such as MLA's query latent.
        rope_dim: How many of the first channels of `q` and `k` rotate by position. The default is
            half of them, and 0 turns the rotation off.
        rope_base: The base of the rotation's frequencies.
        rope_interleaved: Whether neighbouring channels rotate together. Otherwise channel `i` pairs
            with `i + rope_dim / 2`.
        quantize: `"fp8"` or `"fp4"` passes `q` and `k` through `fake_quantize` at the end.
        hadamard: Multiplies `q` and `k` by the Hadamard matrix times `head_dim ** -0.5` after the
            rotation, as serving engines do. `head_dim` must be a power of 2.
        normalize_input: Divides the input by its root mean square first.
        weights_bias: Gives `w` a bias, which starts as ones.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Example:
        >>> q, k, w = fulmen.nn.LightningIndexer(64, 4, 32)(torch.randn(1, 10, 64))
        >>> q.shape, k.shape, w.shape
        (torch.Size([1, 10, 4, 32]), torch.Size([1, 10, 32]), torch.Size([1, 10, 4]))
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        *,
        q_input_size: int | None = None,
        rope_dim: int | None = None,
        rope_base: float = 10000.0,
        rope_interleaved: bool = False,
        quantize: str | None = None,
        hadamard: bool = False,
        normalize_input: bool = False,
        weights_bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_heads < 1 or head_dim < 1:
            raise ValueError(
                f"LightningIndexer: num_heads and head_dim should be at least 1, "
                f"got {num_heads} and {head_dim}"
            )
        if num_heads > MOST_HEADS or head_dim > MOST_CHANNELS:
            raise ValueError(
                f"LightningIndexer: num_heads and head_dim should be at most {MOST_HEADS} and "
                f"{MOST_CHANNELS}, got {num_heads} and {head_dim}"
            )
        if rope_dim is None:
            rope_dim = head_dim // 4 * 2
        if rope_dim % 2 or not 0 <= rope_dim <= head_dim:
            raise ValueError(
                f"LightningIndexer: rope_dim should be even and lie in [0, {head_dim}], "
                f"got {rope_dim}"
            )
        check_quantization("LightningIndexer", head_dim, quantize, hadamard)
        self.num_heads, self.head_dim = num_heads, head_dim
        self.quantize, self.hadamard, self.normalize_input = quantize, hadamard, normalize_input
        self.rope_dim, self.rope_base, self.rope_interleaved = rope_dim, rope_base, rope_interleaved
        q_input_size = hidden_size if q_input_size is None else q_input_size
        like: dict[str, Any] = {"device": device, "dtype": dtype}
        self.wq_b = Linear(q_input_size, num_heads * head_dim, bias=False, **like)
        self.wk = Linear(hidden_size, head_dim, bias=False, **like)
        self.k_norm = nn.LayerNorm(head_dim, eps=1e-6, **like)
        self.weights_proj = WideLinear(hidden_size, num_heads, bias=weights_bias, **like)
        if weights_bias:
            nn.init.ones_(self.weights_proj.bias)

    def reset_parameters(self) -> None:
        """Initialises the parameters again."""
        for module in (self.wq_b, self.wk, self.k_norm, self.weights_proj):
            module.reset_parameters()
        if self.weights_proj.bias is not None:
            nn.init.ones_(self.weights_proj.bias)

    def forward(
        self,
        x: Tensor,
        q_input: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        rope: tuple[Tensor, Tensor] | None = None,
        keys_only: bool = False,
    ) -> tuple[Any, Tensor, Any]:
        """Projects some tokens. No gradient reaches the inputs.

        Args:
            x: The layer's input, `[B, S, hidden_size]`.
            q_input: The queries' own input, `[B, S, q_input_size]`. The default is `x`.
            positions: `[S]` or `[B, S]`. The default is 0 to `S - 1`, so packed documents and
                decoding steps must pass their own.
            rope: `(cos, sin)` in place of `positions`, each `[S, n]` or `[B, S, n]`. They hold
                `rope_dim / 2` angles, or each of them twice, in halves or as neighbours. Any other
                table is an error: on a GPU a device-side assertion, and under `vmap` NaN.
            keys_only: Computes only `k`, and returns None for the other two.

        Returns:
            q: `[B, S, num_heads, head_dim]`.
            k: `[B, S, head_dim]`.
            w: `[B, S, num_heads]`, with the scale `(num_heads * head_dim) ** -0.5`. It is fp32 or
                fp64, and is never rounded to 16 bits on the way.
        """
        hidden_size = self.wk.in_features
        _check_shape("x", x, x.dim() == 3 and x.shape[2] == hidden_size, f"[B, S, {hidden_size}]")
        if q_input is not None or self.wq_b.in_features != hidden_size:
            given, expected = (
                x if q_input is None else q_input,
                [*x.shape[:2], self.wq_b.in_features],
            )
            _check_shape("q_input", given, list(given.shape) == expected, expected)
        x, q_input = x.detach(), None if q_input is None else q_input.detach()
        wide = torch.promote_types(x.dtype, torch.float32)
        rope = self._angles(x, positions, rope, wide) if self.rope_dim > 0 else None

        arguments = projection_arguments(self, x, q_input, rope, keys_only)
        if arguments is None:
            q, k, w = self._by_modules(x, q_input, rope, keys_only)
        else:
            q, k, w = ops._project_tokens.default(*arguments)
            q, k = (q, k) if k.dtype == x.dtype else (q.to(x.dtype), k.to(x.dtype))
        k = quantized(k, self.quantize, self.hadamard)
        return (None, k, None) if keys_only else (quantized(q, self.quantize, self.hadamard), k, w)

    def _by_modules(
        self, x: Tensor, q_input: Tensor | None, rope: Rope | None, keys_only: bool
    ) -> tuple[Any, Tensor, Any]:
        wide, unrounded = torch.promote_types(x.dtype, torch.float32), x
        if self.normalize_input:
            unrounded = _normalized(x.to(wide))
            x = unrounded.to(x.dtype)
        k = self.wk(x)
        k = self.k_norm(k).to(k.dtype)
        k = k if rope is None else rotate(k, *rope, self.rope_interleaved)
        if keys_only:
            return None, k, None

        q = self.wq_b(x if q_input is None else q_input)
        q = q.view(*x.shape[:2], self.num_heads, self.head_dim)
        if rope is not None:
            q = rotate(q, rope[0].unsqueeze(-2), rope[1].unsqueeze(-2), self.rope_interleaved)
        if not isinstance(self.weights_proj, WideLinear):  # published checkpoints keep it in fp32
            unrounded = unrounded.to(self.weights_proj.weight.dtype)
        return (
            q,
            k,
            self.weights_proj(unrounded).to(wide) * (self.num_heads * self.head_dim) ** -0.5,
        )

    def _angles(
        self,
        x: Tensor,
        positions: Tensor | None,
        rope: tuple[Tensor, Tensor] | None,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        batch, length, pairs = x.shape[0], x.shape[1], self.rope_dim // 2
        rows = ((length,), (1, length), (batch, length))
        if rope is not None:
            if positions is not None:
                raise ValueError("LightningIndexer: give positions or rope, not both")
            for part in rope:
                fits = part.shape[:-1] in rows and part.shape[-1] in (pairs, self.rope_dim)
                fits = fits and part.shape == rope[0].shape
                _check_shape("rope", part, fits, f"[S, n] or [B, S, n], n = {pairs} or {2 * pairs}")
            cos, sin = rope if rope[0].shape[-1] == pairs else each_angle_once(*rope)
            return cos.to(dtype), sin.to(dtype)

        if positions is None:
            return first_angles(x, pairs, self.rope_base, dtype)
        _check_shape("positions", positions, positions.shape in rows, "[S] or [B, S]")
        return angles_at(positions, pairs, self.rope_base, dtype)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, head_dim={self.head_dim}, rope_dim={self.rope_dim}"


def _normalized(x: Tensor) -> Tensor:
    """In fewer operators than rms_norm takes on the CPU, which a decoding step notices."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x / length.mul_(x.shape[-1] ** -0.5).clamp_min_(1e-4)


def check_quantization(who: str, head_dim: int, quantize: str | None, hadamard: bool) -> None:
    if quantize not in (None, "fp8", "fp4"):
        raise ValueError(f"{who}: quantize should be None, 'fp8' or 'fp4', got {quantize!r}")
    if hadamard and head_dim & (head_dim - 1):
        raise ValueError(f"{who}: hadamard needs a head_dim that is a power of 2, got {head_dim}")


def quantized(x: Tensor, quantize: str | None, hadamard: bool) -> Tensor:
    """The transform keeps every q·k, and spreads a large channel over all before the rounding."""
    x = _hadamard_transform(x) if hadamard else x
    return x if quantize is None else fake_quantize(x, quantize)


def _hadamard_transform(x: Tensor) -> Tensor:
    """Times D^-0.5. Unlike a matrix product, these sums give a row the same bits in any batch."""
    dim, wide = x.shape[-1], x.to(torch.promote_types(x.dtype, torch.float32))
    for _ in range(int(dim).bit_length() - 1):
        even, odd = wide[..., 0::2], wide[..., 1::2]
        wide = torch.cat([even + odd, even - odd], -1)
    return (wide * dim**-0.5).to(x.dtype)


def _check_shape(name: str, tensor: Tensor, fits: bool, expected: object) -> None:
    if not fits:
        raise ValueError(
            f"LightningIndexer: {name} should have shape {expected}, got {list(tensor.shape)}"
        )
