"""Prints what the installed vLLM requires, without its torch and the packages for GPUs."""

from importlib.metadata import requires

LEFT_OUT = (
    *("torch", "PyNvVideoCodec", "flashinfer", "apache-tvm", "tilelang", "nvidia", "nvtx"),
    *("fastsafetensors", "instanttensor", "quack", "tokenspeed", "humming"),
)
for line in requires("vllm"):
    if "extra ==" not in line and not line.startswith(LEFT_OUT):
        print(line)
