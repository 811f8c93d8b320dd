"""Megatron-Core's DSAttention on fulmen's operators. docs/megatron.md is the guide."""

from megatron.core import __version__ as _version

# Another version may add options to DSAttention, which the layer would ignore.
if not _version.startswith("0.19."):
    raise ImportError(f"fulmen.megatron needs Megatron-Core 0.19, got {_version}")

from ._attention import DSAttention  # noqa: E402
from ._spec import use  # noqa: E402

__all__ = ["DSAttention", "use"]
