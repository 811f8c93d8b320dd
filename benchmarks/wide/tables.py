"""The calls that multiply nothing: tables of keys, rounding, and repeated rows."""

import fulmen
import torch
from torch import Tensor
from torch.nn import functional

from .draw import Call, Draw, Function, shape_of


def key_ranges(draw: Draw) -> Call:
    length, kind = draw.size(16, 131072), draw.choice("window", "cu_seqlens", "position_ids")
    if kind == "window":
        window = draw.size(4, length)

        def last_keys() -> Tensor:
            end = torch.arange(1, length + 1, dtype=torch.int32)
            return torch.stack([(end - window).clamp_min(0), end], -1)

        label = f"{length}, window {window}"
        return Call(label, (), lambda: fulmen.key_ranges(length, window=window), {"own": last_keys})

    starts = torch.randperm(length - 1)[: draw.size(1, length // 8)].add(1).sort().values
    offsets = torch.cat([torch.tensor([0]), starts, torch.tensor([length])]).int()

    def from_offsets(offsets: Tensor) -> Tensor:
        start = offsets[:-1].repeat_interleave(offsets.diff(), output_size=length)
        return torch.stack([start, torch.arange(1, length + 1, dtype=torch.int32)], -1)

    def from_positions(positions: Tensor) -> Tensor:
        token = torch.arange(length)
        return torch.stack([token - positions, (token + 1).expand_as(positions)], -1).int()

    label = f"{length}, {len(starts) + 1} documents by {kind}"
    if kind == "cu_seqlens":
        rivals: dict[str, Function] = {"own": from_offsets}
        return Call(label, (offsets,), lambda x: fulmen.key_ranges(length, cu_seqlens_q=x), rivals)
    positions = (torch.arange(length) - from_offsets(offsets)[:, 0]).repeat(draw.size(1, 8), 1)
    return Call(
        label, (positions,), lambda x: fulmen.key_ranges(position_ids=x), {"own": from_positions}
    )


def block_keys(draw: Draw) -> Call:
    size, keys = draw.choice(2, 4, 16, 64), draw.size(256, 8192)
    shape = draw.size(1, 8), draw.choice(1, keys), draw.size(2, keys // size // 2)
    draw.limit(0, 2 * shape[0] * shape[1] * shape[2] * size)
    blocks = torch.randint(keys // size, shape, dtype=torch.int32)

    def expand(blocks: Tensor) -> Tensor:
        listed = (blocks[..., None] * size + torch.arange(size, dtype=torch.int32)).flatten(2)
        last = torch.arange(keys - shape[1], keys, dtype=torch.int32)[:, None]
        return listed.masked_fill_(listed > last, -1)

    label = f"{shape_of(blocks)} blocks of {size}"
    return Call(label, (blocks,), lambda x: fulmen.block_keys(x, size, keys), {"own": expand})


def fake_quantize(draw: Draw) -> Call:
    """PyTorch can round to e4m3, and has no e2m1."""
    x = draw.tensor(draw.size(1, 32768), draw.choice(32, 64, 128, 128, 256))

    def through_fp8(x: Tensor) -> Tensor:
        blocks = x.detach().to(draw.wide).unflatten(1, (-1, min(x.shape[1], 128)))
        scale = (blocks.abs().amax(-1, keepdim=True).clamp_min(1e-4) / 448).log2().ceil().exp2()
        rounded = (blocks / scale).to(torch.float8_e4m3fn).to(draw.wide) * scale
        rounded = rounded.flatten(1).to(x.dtype)
        return x + (rounded - x.detach()) if x.requires_grad else rounded

    return Call(
        shape_of(x), (x,), lambda x: draw.api.fake_quantize(x, "fp8"), {"cast": through_fp8}, 1
    )


def feeds_repeat(draw: Draw) -> Call:
    rows, width, most = draw.size(4, 200_000), draw.size(1, 1024), draw.size(2, 64)
    draw.limit(0, rows * width * most)
    feeds, counts = draw.tensor(rows, width), torch.randint(most + 1, (rows,))
    counts[0] = 1
    total = int(counts.sum())
    size = total if draw.chance(0.5) else total + total // 8

    def padded(repeated: Tensor) -> Tensor:
        return repeated if size == total else functional.pad(repeated, (0, 0, 0, size - total))

    rivals = {
        "repeat_interleave": lambda x, n: padded(x.repeat_interleave(n, 0, output_size=total)),
        "index": lambda x, n: padded(x[torch.repeat_interleave(n, output_size=total)]),
    }
    label = f"{shape_of(feeds)} to {size} rows"
    return Call(label, (feeds, counts), lambda *x: draw.api.feeds_repeat(*x, size), rivals, 1)


KINDS = {
    "feeds_repeat": (feeds_repeat, 10),
    "key_ranges": (key_ranges, 7),
    "fake_quantize": (fake_quantize, 4),
    "block_keys": (block_keys, 4),
}
