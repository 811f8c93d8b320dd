"""Brings each form of conversation to plain messages, and those to tokens."""

import json
from contextlib import suppress
from typing import Any

from trl.data_utils import maybe_convert_to_chatml

Conversation = dict[str, Any]  # its "messages", and the chat template's "options"
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


def conversation(turns: Any, row: dict[str, Any]) -> Conversation:
    turns = _parsed(turns)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("a conversation should be a list of turns, each with a role and content")
    messages = [_message(turn) for turn in maybe_convert_to_chatml({"messages": turns})["messages"]]
    if row.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, _message({"role": "system", "content": row["system"]}))
    tools, options = (_parsed(row.get(name) or None) for name in ("tools", "chat_template_kwargs"))
    return {"messages": messages, "options": {"tools": tools or None} | (options or {})}


def as_turns(value: Any, role: str) -> Any:
    """A prompt or a completion: turns, those as JSON, or a plain string."""
    with suppress(TypeError, ValueError, LookupError):
        if isinstance(value, str) and {"role", "from"} & json.loads(value)[0].keys():
            return _parsed(value)
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _parsed(value: Any) -> Any:
    """A table may keep a list as JSON."""
    return _without_nulls(json.loads(value) if isinstance(value, str) else value)


def _without_nulls(value: Any) -> Any:
    """A table gives every entry the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role, content = turn.get("role"), turn.get("content", "" if "tool_calls" in turn else None)
    role = str(role).strip().lower()
    role = SHAREGPT_ROLES.get(role, role)
    if role not in ROLES:
        raise ValueError(f"a turn's role should be one of {', '.join(ROLES)}, got {role!r}")
    if isinstance(content, list):
        content = "".join(map(_text_of, content))
    if not isinstance(content, str):
        raise ValueError(f"a turn's content should be text, got {type(content).__name__}")
    return turn | {"role": role, "content": content}


def _text_of(part: Any) -> str:
    if isinstance(part, dict):
        part = part.get("text", part.get("thinking", part.get("reasoning")))
    if not isinstance(part, str):
        raise ValueError("a turn has a part that is not text, such as an image")
    return part


def rendered(chat: Conversation, tokenizer: Any) -> str:
    """As TRL's SFTTrainer does. A base model takes a prompt and its completion as they are."""
    messages = chat["messages"]
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(messages, tokenize=False, **chat["options"])
    if [message["role"] for message in messages] != ["user", "assistant"]:
        raise ValueError("it is a conversation, and the tokenizer has no chat template")
    end = tokenizer.eos_token or ""
    return (messages[0]["content"] + messages[1]["content"]).removesuffix(end) + end
