from torch import Tensor

from ._library import ops


def fake_quantize(x: Tensor, format: str) -> Tensor:
    """Rounds a tensor as a serving engine stores it, and keeps its dtype.

    Blocks of the last dimension share a scale that is a power of two. Values round to the nearest
    even, and a block with a value that is not finite becomes NaN. The gradient passes through.

    Args:
        x: Any float tensor.
        format: `"fp8"` is e4m3 in blocks of 128, with the scale
            `2 ** ceil(log2(max(amax, 1e-4) / 448))`. `"fp4"` is e2m1 in blocks of 32, with the
            scale `2 ** ceil(log2(amax / 6))`, which is at least 2^-126.

    Returns:
        The rounded values.

    Example:
        >>> fulmen.fake_quantize(torch.tensor([6.0, 2.4, 0.3]), "fp4").tolist()
        [6.0, 2.0, 0.5]
    """
    return ops.fake_quantize.default(x, format)
