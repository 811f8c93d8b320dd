"""What the rules share: the library that holds them, and an operator's arguments by name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverloadPacket

Arguments = dict[str, Any]

library = torch.library.Library("fulmen", "IMPL")


def by_name(packet: OpOverloadPacket, values: Sequence[Any]) -> Arguments:
    """The dispatcher leaves out trailing arguments that have their defaults."""
    schema = packet.default._schema.arguments
    return {a.name: values[i] if i < len(values) else a.default_value for i, a in enumerate(schema)}
