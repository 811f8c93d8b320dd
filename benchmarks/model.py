"""Whole models: a warm-up step, and a sparse training step."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import fulmen
import torch
from measure import Report, status_kib, time_in_turn
from torch import Tensor

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M", 8192
MEMORY_LIMIT = 16 * 10**9


def step(on_reference: bool) -> tuple[float, float, float]:
    """Seconds, the whole process's peak in GB, and the loss. Weights and inputs are fp32."""
    import transformers  # the other benchmarks run without it

    # The reference should raise well before it has taken all of the machine's memory.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT,) * 2)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    indexers = fulmen.hf.attach(model)
    optimizer = torch.optim.AdamW(indexers.parameters())
    if on_reference:
        vars(fulmen.nn._training)["indexer_kl_loss"] = fulmen.reference.indexer_kl_loss
    start = time.perf_counter()
    model(torch.randint(model.config.vocab_size, (1, TOKENS)), use_cache=False)
    assert indexers.loss is not None
    indexers.loss.backward()
    optimizer.step()
    return time.perf_counter() - start, status_kib("VmHWM") * 1024 / 1e9, indexers.loss.item()


def warm_up_step(report: Report) -> None:
    report.begin(f"A warm-up step of {MODEL}: {TOKENS} tokens, recommended indexers, fp32")
    for name in ("fulmen", "fulmen.reference"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                seconds, peak, loss = pool.submit(step, name != "fulmen").result()
            except (OSError, RuntimeError) as error:  # no download, or no memory
                print(f"  {name} did not run: {str(error).splitlines()[0]}")
                continue
        report.add(f"{name} (loss {loss:.4f})", seconds, "s")
        report.add(f"{name}, whole process", peak, "GB", at_most=8 if name == "fulmen" else None)


def two_layers(**sparse: Any) -> Any:
    """Of SmolLM2's size, with a small vocabulary."""
    import transformers  # the other benchmarks run without it

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    rest = {"vocab_size": 256, "max_position_embeddings": 2 * TOKENS, "eos_token_id": None}
    config = transformers.AutoConfig.for_model("llama", **sizes, **heads, **rest)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if sparse:
        fulmen.hf.attach(model, stage="sparse", **sparse)
    return model


def sparse_step(report: Report) -> None:
    report.begin("Two layers of SmolLM2's size, both passes, fp32: speed-up over the stock model")

    def both_passes(model: Any, ids: Tensor) -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()

    for tokens, topk in [(2048, 256), (TOKENS, 256), (TOKENS, 2048)]:
        ids = torch.randint(256, (1, tokens))
        models = {"stock": two_layers(), "blocks": two_layers(topk=topk)}
        models["tokens"] = two_layers(topk=topk, block_size=1)
        jobs = {name: partial(both_passes, model, ids) for name, model in models.items()}
        seconds = time_in_turn(jobs, rounds=3)
        stock, label = seconds["stock"], f"{tokens} tokens, top-{topk}"
        report.add(f"{label} (stock: {stock:.3g} s)", stock / seconds["tokens"], "x")
        goal = 1.3 if topk == 2048 else None
        report.add(f"{label}, in blocks of 4", stock / seconds["blocks"], "x", at_least=goal)


BENCHMARKS = {"model": warm_up_step, "sparse-model": sparse_step}
