"""Brings each form of conversation to plain messages, and marks the assistant's tokens."""

import json
from functools import cached_property
from typing import Any

from trl.chat_template_utils import get_training_chat_template, has_generation_markers
from trl.data_utils import common_prefix_length, maybe_convert_to_chatml

Conversation = dict[str, Any]  # its "messages" and "tools"
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def conversation(turns: Any, row: dict[str, Any]) -> Conversation:
    turns = _parsed(turns)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("a conversation should be a list of turns, each with a role and content")
    # A table gives every turn the fields of all the others, as nulls.
    turns = [{key: value for key, value in turn.items() if value is not None} for turn in turns]
    messages = [_message(turn) for turn in maybe_convert_to_chatml({"messages": turns})["messages"]]
    if row.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, _message({"role": "system", "content": row["system"]}))
    return {"messages": messages, "tools": _parsed(row.get("tools") or None) or None}


def as_turns(value: Any, role: str) -> Any:
    """A prompt or a completion, which may be a plain string."""
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _parsed(value: Any) -> Any:
    """A table may keep a list as JSON."""
    return json.loads(value) if isinstance(value, str) else value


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
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        raise ValueError("a turn has a part that is not text, such as an image")
    return text


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def marked_template(self) -> Any:
        """One that marks the assistant's turns: the tokenizer's own, or TRL's version of it."""
        if has_generation_markers(self.tokenizer.chat_template):
            return self.tokenizer.get_chat_template()
        try:
            return get_training_chat_template(self.tokenizer, require_prefix_preservation=False)
        except ValueError:
            return None

    def encode(self, chat: Conversation) -> tuple[list[int], list[int]]:
        """The tokens, and which of them are the assistant's."""
        messages = chat["messages"]
        if not self.tokenizer.chat_template:
            return self.without_template(messages)
        if self.marked_template:
            options = {"chat_template": self.marked_template, "return_assistant_tokens_mask": True}
            encoded = self.tokenizer.apply_chat_template(messages, chat["tools"], **options)
            return encoded["input_ids"], encoded["assistant_masks"]

        def tokens(turns: int, **options: Any) -> list[int]:
            render = self.tokenizer.apply_chat_template
            return render(messages[:turns], chat["tools"], **options)["input_ids"] if turns else []

        ids = tokens(len(messages))
        mask = [0] * len(ids)
        for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            start = common_prefix_length(tokens(i, add_generation_prompt=True), ids)
            end = common_prefix_length(tokens(i + 1), ids)
            if end <= start and messages[i]["content"]:
                raise ValueError("the chat template needs {% generation %} around the assistant")
            mask[start:end] = [1] * (end - start)
        return ids, mask

    def without_template(self, messages: list[dict[str, Any]]) -> tuple[list[int], list[int]]:
        """A base model can take a prompt and its completion as they are."""
        if [message["role"] for message in messages] != ["user", "assistant"]:
            raise ValueError("it is a conversation, and the tokenizer has no chat template")
        prompt, completion = (message["content"] for message in messages)
        ids = self.tokenizer(prompt + completion, verbose=False)["input_ids"]
        start = common_prefix_length(self.tokenizer(prompt, verbose=False)["input_ids"], ids)
        return ids, [0] * start + [1] * (len(ids) - start)
