"""Whatever is wrong with the user's input ends the command in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from .secrets import redacted


@contextmanager
def one_line(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has errors of its own
        reason = " ".join(str(error).strip().partition("\n")[0].split()).removeprefix("fulmen.hf: ")
        raise SystemExit(redacted(f"error: {what}: {reason or type(error).__name__}")) from None
