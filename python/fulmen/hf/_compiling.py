"""Lets `generate` compile its decoding steps on a CPU, as it does by itself on a GPU."""

from transformers import CompileConfig

from . import _compat


def cpu_compile_config() -> CompileConfig:
    """X"""
    # A graph checks the shape of every custom operator's result, which a small model notices.
    config = CompileConfig(mode="default")
    config.mode, config.options = None, {"size_asserts": False}  # type: ignore[assignment]
    _compat.allow_on_cpu(config)
    return config
