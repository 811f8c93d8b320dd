"""What torch 2.11 gets wrong while it traces."""

import torch


def is_exporting() -> bool:
    """Its torch.compiler.is_exporting() is also true under torch.compile."""
    return torch.compiler._is_exporting_flag
