"""Finds the text or the conversation in a row."""

import io
from collections.abc import Iterator
from typing import Any

from .conversations import Conversation, as_turns, conversation
from .formats import COMMAS, FIRST_LINE

# A text may be of any size, so it comes in pieces. A conversation is one piece.
Content = str | Conversation
CHAT_COLUMNS = ("messages", "conversations")
COLUMNS = ("text", *CHAT_COLUMNS, "completion", "output")
MOST_NULS = 0.01  # of a text's characters, beyond a stray one


def pieces_of(row: Any, column: str | None, size: int) -> Iterator[Content]:
    """Nothing for an empty row. A piece of text ends at the first line end after `size`."""
    content = _content(row, column) if isinstance(row, dict) else row
    if isinstance(content, dict):
        yield content
        return
    file = io.StringIO(content) if isinstance(content, str | None) else content
    if not isinstance(file, io.TextIOBase):
        raise ValueError(f"expected text or a conversation, got {type(content).__name__}")
    while text := file.read(size) + file.readline(size):
        if text.count("\0") > 1 + MOST_NULS * len(text):
            raise ValueError("it is full of NUL characters, so it is not UTF-8 text")
        if text.strip():
            yield text


def _content(row: dict[str, Any], column: str | None) -> Any:
    alike = {name.strip().lower(): value for name, value in row.items()} | row
    wanted = [column if column in row else column.lower()] if column else COLUMNS
    if not (present := [name for name in wanted if name in alike]):
        is_one = len(row) == 1 and any(separator in next(iter(row)) for separator in ";\t|")
        advice = COMMAS if is_one else "--column chooses one"
        advice = FIRST_LINE if len(row) > 1 and "" in row else advice
        raise ValueError(f"it has no column {column or 'text'!r}, only {list(row)}: {advice}")
    name = next((name for name in present if alike[name] not in (None, "", [])), None)
    if name is None:
        return None
    value = alike[name]
    if name == "completion" and not column and alike.get("prompt"):
        turns = [*as_turns(alike["prompt"], "user"), *as_turns(value, "assistant")]
        return conversation(turns, alike)
    if name == "output" and not column and alike.get("instruction"):  # Alpaca's form
        prompt = "\n\n".join(filter(None, [alike["instruction"], alike.get("input")]))
        return conversation([*as_turns(prompt, "user"), *as_turns(value, "assistant")], alike)
    return (
        conversation(value, alike)
        if name in CHAT_COLUMNS or isinstance(value, list | dict)
        else value
    )
