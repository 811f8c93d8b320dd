"""How the private operators behave under vmap, DTensor, FlopCounterMode and the compiler.

Their gradients are in torch_ext/autograd.
"""

from . import collectives, dtensor, flops, vmap  # noqa: F401
