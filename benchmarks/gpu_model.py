"""A random model of Llama-3.1-8B's shape on a GPU, sparse beside dense FlashAttention."""

import statistics
from functools import partial
from typing import Any

import fulmen
import torch
from gpu import DEVICE, sized
from measure import REHEARSAL, Report, now
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

TOPK, STEPS = (16, 1) if REHEARSAL else (2048, 16)
GOAL_AT, BATCH = 131072, 3
# An eager step may wait for Python, which a serving engine's CUDA graph does not.
GOALS = {"the prompt": 2, "a step's kernels": 1.8, f"a step's kernels, batch of {BATCH}": 3}


def random_llama() -> Any:
    import transformers  # the other benchmarks run without it

    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=sized(128256),
        hidden_size=32 if REHEARSAL else 4096,
        intermediate_size=sized(14336),
        num_hidden_layers=sized(32),
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=131072,
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).eval()


def seconds_of(model: Any, tokens: int) -> dict[str, float]:
    """Of a prompt, and of the steps that then bring the sequence to `tokens`."""
    cache: Any = None

    def call(ids: Tensor) -> float:
        nonlocal cache
        start = now()
        result = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        seconds, cache = now() - start, result.past_key_values
        assert result.logits.isfinite().all()
        return seconds

    def kernel_seconds(tokens: Tensor) -> float:
        activity = ProfilerActivity.CPU if REHEARSAL else ProfilerActivity.CUDA
        with profile(activities=[activity]) as trace:
            call(tokens)
        events = trace.key_averages()
        busy = (e.self_cpu_time_total if REHEARSAL else e.self_device_time_total for e in events)
        return sum(busy) / 1e6

    # Each token comes four times, so that neighbours' selections overlap as trained ones do.
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE).repeat_interleave(4, 1)
    prompt, steps, last = ids[:, : tokens - 2].split([tokens - STEPS - 3, STEPS, 1], 1)
    seconds = {"the prompt": call(prompt)}
    seconds["a step"] = statistics.median(map(call, steps.split(1, 1)))
    seconds["a step's kernels"] = kernel_seconds(last)
    cache.batch_repeat_interleave(BATCH)
    call(last.expand(BATCH, 1))  # which moves the cache
    return seconds | {f"a step's kernels, batch of {BATCH}": kernel_seconds(last.expand(BATCH, 1))}


@torch.no_grad()
def llama(tokens: int, report: Report) -> None:
    model, length = random_llama(), sized(tokens)
    seconds = {}

    def measure(way: str) -> None:
        report.begin(f"Llama-3.1-8B's shape at {length} tokens, {way}")
        seconds_of(model, 2 * TOPK)  # loads the kernels
        seconds[way] = seconds_of(model, length)
        report.times(seconds[way])

    # The stock model's cache copies every key on each step, and the dense stage's does not.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        measure("stock")
        indexers = fulmen.hf.attach(model, topk=TOPK, stage="dense")
        measure("dense stage")
    indexers.stage = "sparse"
    measure(f"top-{TOPK}")

    report.begin(f"Top-{TOPK} at {length} tokens, over the faster dense way")
    *dense, sparse = seconds.values()
    for name, own in sparse.items():
        goal = GOALS.get(name) if tokens == GOAL_AT else None
        report.add(name, min(way[name] for way in dense) / own, "x", at_least=goal)


BENCHMARKS = {f"gpu-llama-{size}k": partial(llama, size * 1024) for size in (32, 128)}
