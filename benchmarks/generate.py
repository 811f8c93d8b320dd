"""`generate` at its defaults, over the fastest dense way, beside the floor of no attention."""

import statistics
from functools import partial
from typing import Any

import fulmen
import torch
from measure import Job, Report, now, peak_mib
from torch import Tensor

TOPK, LONG, SHORT, STEPS, ROUNDS = 1024, 32768, 900, 12, 7
SHAPES = {"Qwen3-0.6B's shape": 8, "the same with four heads for each key head": 4}  # key heads


def remove_attention(model: Any) -> None:
    """Its linear layers run as a sparse model's do, and its prompt goes in the same chunks."""
    import transformers  # the other benchmarks run without it
    from fulmen.hf._long_prompts import CHUNK_VALUES
    from fulmen.hf._products import LinearForward, plain_linears

    for layer in plain_linears(model):
        vars(layer)["forward"] = LinearForward(layer)
    transformers.AttentionInterface.register(
        "none", lambda _, q, *__, **___: (q.transpose(1, 2), None)
    )
    model.set_attn_implementation("none")
    model.generation_config.prefill_chunk_size = CHUNK_VALUES // model.config.hidden_size


def prompt_cache(model: Any, kind: str) -> Any:
    """The floor's keeps nothing, or each chunk would copy the keys before it."""
    import transformers

    cache: Any = transformers.DynamicCache(config=model.config)
    if kind == "floor":
        cache.update = lambda keys, values, *_, **__: (keys, values)
    return cache


def two_layers(key_heads: int, kind: str, dtype: torch.dtype = torch.float32) -> Any:
    """Of Qwen3-0.6B's shape, with a small vocabulary."""
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 16, "num_key_value_heads": key_heads, "head_dim": 128}
    rest = {"vocab_size": 256, "max_position_embeddings": 40960, "eos_token_id": None}
    config = transformers.AutoConfig.for_model("qwen3", **sizes, **heads, **rest)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if kind == "floor":
        remove_attention(model)
    if kind in ("sparse", "dense stage"):
        fulmen.hf.attach(model, topk=TOPK, context=LONG, stage=kind.split()[0])
    return model.eval()


class Decoding:
    """A sequence that goes on from its cache, and the time of each step."""

    def __init__(self, model: Any, ids: Tensor, cache: Any, **options: Any) -> None:
        self.options = {"do_sample": False, "max_new_tokens": STEPS, **options}
        self.model, self.ids, self.cache, self.seconds = model, ids, cache, list[float]()

    def go_on(self) -> None:
        moments = []

        def note(ids: Tensor, scores: Tensor) -> Tensor:
            moments.append(now())
            return scores

        self.ids = self.model.generate(
            self.ids, cache=self.cache, logits_processor=[note], **self.options
        )
        self.seconds += torch.tensor(moments, dtype=torch.float64).diff().tolist()


def after_random_tokens(key_heads: int, kind: str, tokens: int) -> Decoding:
    import transformers

    model, tokens = two_layers(key_heads, kind), 1 if kind == "floor" else tokens
    ids = torch.randint(256, (1, tokens + 1))
    static = partial(transformers.StaticCache, max_cache_len=tokens + (ROUNDS + 1) * STEPS + 1)
    make: Any = static if kind == "stock, static cache" else transformers.DynamicCache
    cache = make(config=model.config)
    if kind == "sparse":  # the indexers' keys decide which keys a step reads
        model(ids[:, :-1], cache=cache, logits_to_keep=1)
    for layer in range(2) if kind != "sparse" else ():
        cache.update(*torch.randn(2, 1, key_heads, tokens, 128), layer)
    return Decoding(model, ids, cache)


def compare(report: Report, times: dict[str, list[float]], goal: float) -> None:
    seconds = {kind: statistics.median(each) for kind, each in times.items()}
    report.times(seconds)
    dense = min(value for kind, value in seconds.items() if kind not in ("sparse", "floor"))
    report.add("over the fastest dense way", dense / seconds["sparse"], "x", at_least=goal)
    report.add("the floor, over the fastest dense way", dense / seconds["floor"], "x")


@torch.no_grad()
def steps(report: Report) -> None:
    kinds = ("stock", "stock, static cache", "dense stage", "sparse", "floor")
    for shape, key_heads in SHAPES.items():
        for tokens, goal in [(LONG, 2.5), (SHORT, 0.9)]:
            report.begin(f"A decoding step after {tokens} tokens: {shape}, top-{TOPK}, fp32")
            runs = {kind: after_random_tokens(key_heads, kind, tokens) for kind in kinds}
            for _ in range(ROUNDS):
                for run in runs.values():
                    run.go_on()
            compare(report, {kind: run.seconds for kind, run in runs.items()}, goal)


def prompt_job(key_heads: int, kind: str, tokens: int) -> Job:
    ids, model = torch.randint(256, (1, tokens)), two_layers(key_heads, kind)
    return lambda: model.generate(ids, cache=prompt_cache(model, kind), max_new_tokens=1)


def prompt(report: Report) -> None:
    for shape, key_heads in SHAPES.items():
        report.begin(f"A prompt of {LONG} tokens, timed once: {shape}, top-{TOPK}, fp32")
        seconds = {}
        for kind in ("stock", "sparse", "dense stage", "floor"):
            job, start = prompt_job(key_heads, kind, LONG), now()
            job()
            seconds[kind] = [now() - start]
        compare(report, seconds, 2.0)


def prompt_memory(report: Report) -> None:
    report.begin("A prompt's memory, with its cache, at 1280 and 12,800 tokens: Qwen3-0.6B's shape")
    growth = {}
    for kind in ("stock", "sparse"):
        short, long = (peak_mib(prompt_job, 8, kind, tokens) for tokens in (1280, 12800))
        report.add(f"{kind} (from {short:.0f} MiB)", long, "MiB")
        growth[kind] = long / short
    report.add("its growth, over the stock model's", growth["sparse"] / growth["stock"], at_most=1)


BENCHMARKS = {"generate": steps, "prompt": prompt, "prompt-memory": prompt_memory}
