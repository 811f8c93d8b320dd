"""Lets `generate` compile its decoding steps on a CPU, as it does by itself on a GPU."""

from transformers import CompileConfig

from . import _compat


def cpu_compile_config() -> CompileConfig:
    """A `compile_config` with which `generate` compiles its decoding steps on a CPU.

    transformers does that by itself only on a GPU. Use it with a static cache. Compiling takes
    minutes for a whole model, and happens again when the cache's length first changes.

    Returns:
        transformers' `CompileConfig`.

    Example:
        >>> model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> indexers = fulmen.hf.attach(model, topk=4, stage="sparse")
        >>> ids, config = torch.randint(100, (1, 8)), fulmen.hf.cpu_compile_config()
        >>> options = {"cache_implementation": "static", "compile_config": config}
        >>> model.generate(ids, max_new_tokens=3, **options).shape
        torch.Size([1, 11])
    """
    # A graph checks the shape of every custom operator's result, which a small model notices.
    config = CompileConfig(mode="default")
    config.mode, config.options = None, {"size_asserts": False}  # type: ignore[assignment]
    _compat.allow_on_cpu(config)
    return config
