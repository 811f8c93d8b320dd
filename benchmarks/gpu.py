"""The speed targets on a GPU. They are set for an H100."""

import fulmen
import indexer_baselines as baselines
import peers
import products
import sparse
import torch
from indexer import Sizes
from measure import REHEARSAL, Job, Report, time_in_turn

DEVICE = "cpu" if REHEARSAL else "cuda"


def sized(size: int) -> int:
    return max(size // 512, 1) if REHEARSAL else size


MM_SIDE = sized(8192)
LOSS = Sizes(sized(16384), 64, 128, 128, 192, torch.bfloat16)
MLA = sparse.Mla(sized(4096), sized(32768), sized(2048), 128, DEVICE)
LONGEST = LOSS._replace(tokens=sized(131072))


def mm_job() -> Job:
    a, b = torch.randn(2, MM_SIDE, MM_SIDE, dtype=torch.bfloat16, device=DEVICE)
    return lambda: a @ b


def loss(report: Report) -> None:
    report.begin("loss")
    q, k, w, attn_q, attn_k = inputs = LOSS.inputs(DEVICE)
    scale = LOSS.attn_dim**-0.5
    # About what attention over so many random keys has.
    seen = torch.arange(1, LOSS.tokens + 1, device=DEVICE)
    lse = (seen.log() + 0.5).repeat(1, LOSS.attn_heads, 1)
    compiled = torch.compile(baselines.loss_of_last_rows, dynamic=True, disable=REHEARSAL)

    def fused(attn_lse: torch.Tensor | None) -> object:
        value = fulmen.indexer_kl_loss(*inputs, attn_scale=scale, attn_lse=attn_lse)
        return torch.autograd.grad(value, (q, k, w))

    plain = "PyTorch, 512 rows at a time, compiled"
    seconds = time_in_turn(
        {
            "lse given": lambda: fused(lse),
            "no lse": lambda: fused(None),
            "top-2048": lambda: fulmen.indexer_topk(q, k, w, 2048),
            plain: lambda: baselines.loss_with_gradients(compiled, 512, inputs, lse[0]),
            "torch.mm": mm_job(),
        }
    )
    report.times(seconds)
    rate, mm_rate = LOSS.loss_flops / seconds["lse given"], 2 * MM_SIDE**3 / seconds["torch.mm"]
    report.add("useful rate", rate / 1e12, "TFLOP/s")
    report.add("share of torch.mm's rate", rate / mm_rate, at_least=0.45)
    report.add("speed-up over PyTorch", seconds[plain] / seconds["lse given"], at_least=3)


def attention(report: Report) -> None:
    report.begin("sparse attention")
    inputs = MLA.inputs()
    seconds = time_in_turn(
        {
            "forward": lambda: sparse.fused_attention(*inputs),
            "both passes": sparse.both_passes(sparse.fused_attention, MLA.queries, *inputs),
            "torch.mm": mm_job(),
            **peers.jobs(*inputs),
        }
    )
    report.times(seconds)
    at_mm_rate = MLA.forward_flops / (2 * MM_SIDE**3) * seconds["torch.mm"]
    report.add("forward share of torch.mm", at_mm_rate / seconds["forward"], at_least=0.35)
    report.add("share in both passes", 3 * at_mm_rate / seconds["both passes"], at_least=0.25)


def longest_loss(report: Report) -> None:
    report.begin(f"loss at {LONGEST.tokens} tokens")
    inputs = LONGEST.inputs(DEVICE)
    if not REHEARSAL:
        torch.cuda.reset_peak_memory_stats()
    value = fulmen.indexer_kl_loss(*inputs, attn_scale=LONGEST.attn_dim**-0.5)
    workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    report.add("value", value.item())
    report.add("workspace", workspace / 2**20, "MiB", at_most=1024)


def matmul(report: Report) -> None:
    report.begin("fp16 addmm, long")
    c, a, b = (t.to(DEVICE) for t in products.long_operands(torch.float16, sized(products.LONG)))
    copy = torch.empty_like(a)
    seconds = time_in_turn(
        {
            "fulmen": lambda: fulmen.addmm(c, a, b),
            "torch.addmm": lambda: torch.addmm(c, a, b),
            "a copy that moves as many bytes": lambda: copy.copy_(a),
        }
    )
    report.times(seconds)
    share = seconds["a copy that moves as many bytes"] / seconds["fulmen"]
    report.add("share of the copy bandwidth", share, at_least=0.7)

    report.begin("bf16 speed-up")
    with torch.device(DEVICE):
        for shapes in [
            ((4096, 4096), (4096, 4096)),
            ((128, 1024, 128), (128, 128, 1024)),
            ((64, 512, 1024), (1, 1024, 1024)),
            ((1, 1024, 1024), (64, 1024, 1024)),
        ]:
            a_shape, b_shape = (tuple(map(sized, shape)) for shape in shapes)
            products.compare_products(report, a_shape, b_shape, torch.bfloat16, 0.95, 0.95)


def repeat(report: Report) -> None:
    def share_of_fill(rows: int, width: int) -> float:
        feeds = torch.randn(rows, width, dtype=torch.bfloat16, device=DEVICE)
        counts, out = torch.randint(8, (rows,), device=DEVICE), feeds.new_empty(4 * rows, width)
        jobs = {"fulmen": lambda: fulmen.feeds_repeat(feeds, counts, 4 * rows), "fill": out.zero_}
        seconds = time_in_turn(jobs)
        return seconds["fill"] / seconds["fulmen"]

    report.begin("feeds_repeat's share of the fill bandwidth")
    for rows, width in ((65536, 1024), (4_194_304, 16)):
        report.add(f"{rows}x{width}", share_of_fill(sized(rows), width), at_least=0.8)


BENCHMARKS = {
    "gpu-loss": loss,
    "gpu-attention": attention,
    "gpu-matmul": matmul,
    "gpu-repeat": repeat,
    "gpu-longest": longest_loss,
}
