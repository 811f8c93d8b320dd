"""Lets vLLM's wheel for CUDA run on a CPU, for tests alone."""


def platform():
    import torch

    return None if torch.cuda.is_available() else "plain_cpu_platform.PlainCpu"
