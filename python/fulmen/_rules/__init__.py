"""How the private operators behave under vmap, DTensor, FlopCounterMode and the compiler.

Their gradients are in torch_ext/autograd.
"""

import sys
from importlib import import_module

from . import collectives, inductor_products, vmap  # noqa: F401


def register_for_what_is_loaded() -> bool:
    """Importing DTensor and the FLOP counter takes most of a second, so their rules wait until the
    program has done that itself. The library calls this when it meets a mode or a subclass."""
    if "torch.distributed.tensor" in sys.modules:
        import_module(".dtensor", __name__)
    if "torch.utils.flop_counter" in sys.modules:
        import_module(".flops", __name__).teach_running_counters()
    return True


register_for_what_is_loaded()
