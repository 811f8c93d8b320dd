"""What the compiled library asks of Python; torch_ext/python_callbacks.h is the other side."""

import ctypes

import torch

from ._groups import default_name
from ._rules import register_for_what_is_loaded
from ._rules.compile_cache import tag_cache_key

_library = torch.library.Library("fulmen_python", "DEF")
_library.define("run_signal_handlers() -> int")
_library.define("default_group_name() -> str?")
_library.define("prepare_to_trace() -> bool")
_library.define("register_rules() -> bool")
_library.impl("register_rules", register_for_what_is_loaded, "CPU")
_library.impl("prepare_to_trace", tag_cache_key, "CPU")
_library.impl("run_signal_handlers", ctypes.pythonapi.PyErr_CheckSignals, "CPU")
_library.impl("default_group_name", default_name, "CPU")
