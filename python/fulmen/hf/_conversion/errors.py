"""Whatever goes wrong in a conversion is one line that says where."""

import json
from collections.abc import Iterator
from contextlib import contextmanager


def first_line(error: BaseException) -> str:
    if isinstance(error, UnicodeError):
        return f"it is not UTF-8 text: {error}"
    if isinstance(error, json.JSONDecodeError):
        return f"line {error.lineno} is not JSON: {error.msg}"
    if isinstance(error, RuntimeError) and "inline_container.cc" in str(error):  # from torch.save
        return "a file could not be written whole: the disk may be full"
    line = " ".join(str(error).strip().partition("\n")[0].split())
    return line.removeprefix("fulmen.hf: ") or type(error).__name__


@contextmanager
def one_line(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has errors of its own
        raise ValueError(f"fulmen.hf: {what}: {first_line(error)}") from error
