"""Refuses what cannot work, by name."""

import torch
from torch import Tensor


def refusal(what: str) -> ValueError:
    return ValueError(f"fulmen.hf: {what} is not supported")


def refuse_where(anywhere: Tensor, what: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(~anywhere.any(), f"fulmen.hf: {what} is not supported")
    elif anywhere.any():
        raise refusal(what)
