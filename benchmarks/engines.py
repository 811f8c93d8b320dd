"""`generate` beside llama.cpp on the same weights, in the dtype that a folder opens in.

FOLDER names the converted model; by default it is the one that `make demo-convert` writes.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import fulmen
import torch
from generate import LONG, STEPS, Decoding, two_layers
from measure import Report, now
from torch import Tensor

ROUNDS = 5
# llama.cpp's format of the weights, and whether it uses its flash attention.
PEERS = {"F16": ("F16", True), "F16, no flash": ("F16", False), "Q8_0": ("Q8_0", True)}


def race(
    report: Report, model: Any, ids: Tensor, peers: list[str], goals: dict[str, float]
) -> None:
    """The prompt is timed once for each, and then they take turns at decoding."""
    import transformers  # the other benchmarks run without these
    from llama_cpp_peer import Engine, write

    room, prompts = ids.shape[1] + (ROUNDS + 1) * STEPS + 1, {}
    engines: dict[str, Engine] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in peers:
            form, flash_attention = PEERS[name]
            write(model, path := Path(folder, f"{len(engines)}.gguf"), form)
            same = Engine(path, 256, flash_attention)
            found, expected = same.read(ids[0, :32].tolist()), model(ids[:, :32]).logits[0, -1]
            assert torch.corrcoef(torch.stack([found, expected.float()]))[0, 1] > 0.99
            engines[name], start = Engine(path, room, flash_attention), now()
            engines[name].read(ids[0].tolist())
            prompts[name] = now() - start

    caches: dict[str, Any] = {"eager": transformers.DynamicCache(config=model.config)}
    if "compiled" in goals:
        caches["compiled"] = transformers.StaticCache(model.config, room)
    runs = {}
    for name, cache in caches.items():
        start, first = now(), model.generate(ids, cache=cache, max_new_tokens=1, do_sample=False)
        prompts.setdefault("fulmen", now() - start)
        options = {"compile_config": fulmen.hf.cpu_compile_config()} if name == "compiled" else {}
        runs[name] = Decoding(model, first, cache, **options)
        runs[name].go_on()
        if name == "compiled":
            report.add("the compiled run's prompt and compiling", now() - start, "s")
        runs[name].seconds.clear()

    steps = defaultdict(list)
    for _ in range(ROUNDS):
        for run in runs.values():
            run.go_on()
        for name, engine in engines.items():
            token = 1
            for _ in range(STEPS):
                start, token = now(), int(engine.read([token]).argmax())
                steps[name].append(now() - start)
    steps.update({name: run.seconds for name, run in runs.items()})
    seconds = {name: statistics.median(each) for name, each in steps.items()}

    for what, times in {"the prompt": prompts, "a step": seconds}.items():
        report.times({f"{what}, {name}": value for name, value in times.items()})
        best = min(value for name, value in times.items() if name.startswith("F16"))
        for name in times.keys() - engines.keys():
            label = f"{what}, {name}, over the faster F16"
            report.add(label, best / times[name], "x", at_least=goals.get(name))


@torch.no_grad()
def converted(report: Report) -> None:
    import transformers

    folder = os.environ.get("FOLDER", "out/demo")
    text = subprocess.check_output([sys.executable, "examples/corpus.py"], text=True)
    model = fulmen.hf.from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    model.generation_config.eos_token_id = None
    lengths: dict[int, dict[str, float]] = {
        8100: {"fulmen": 2.2, "eager": 1.2, "compiled": 2},
        128: {"compiled": 0.8},
        1024: {},
        2048: {},
        4096: {},
    }
    for tokens, goals in lengths.items():
        report.begin(f"{folder} in {model.dtype}, after {tokens} tokens")
        race(report, model, ids[:, :tokens], [*PEERS][: 3 if goals else 2], goals)


@torch.no_grad()
def long_prompt(report: Report) -> None:
    report.begin(f"Two layers of Qwen3-0.6B's shape in bf16, after {LONG} tokens")
    model, ids = two_layers(8, "sparse", torch.bfloat16), torch.randint(256, (1, LONG))
    race(report, model, ids, ["F16"], {"fulmen": 4, "eager": 4})


BENCHMARKS = {"engines": converted, "engines-32k": long_prompt}
