"""Keeps tokens, passwords and local paths out of what the command writes and prints."""

import hashlib
import re
from typing import Any

_SECRET_FLAG = re.compile(r"(token|password|secret|key)$")
_DIGEST = re.compile(r"sha256:[0-9a-f]{16}")
# Numbers, and the constants that Trainer's flags take.
_HARMLESS = re.compile(r"True|False|None|-?[\d.]{1,20}(e[+-]?\d+)?")


def publishable(settings: dict[str, Any]) -> dict[str, Any]:
    """Enough to tell whether a setting has changed. Any text may hold a path or a password, so it
    becomes a digest. A secret decides no result, and is left out."""
    return {name: _digest(v) for name, v in settings.items() if not _SECRET_FLAG.search(name)}


def is_digest(value: Any) -> bool:
    return isinstance(value, str) and _DIGEST.fullmatch(value) is not None


def _digest(value: Any) -> Any:
    if not isinstance(value, str) or is_digest(value) or _HARMLESS.fullmatch(value):
        return value
    return "sha256:" + hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:16]


def redacted(message: str) -> str:
    """Without the credentials in a URL, or a hub token."""
    message = re.sub(r"(?<=://)[^/\s]*@", "***@", message)
    message = re.sub(r"(://[^\s?]*\?)[^\s'\"]*[^\s'\":]", r"\1***", message)
    return re.sub(r"\bhf_[A-Za-z0-9]{16,}", "***", message)


def flags_only(message: str) -> str:
    """argparse quotes arguments that it cannot place, and a mistyped flag may carry a secret."""
    if match := re.match(r"(unrecognized arguments:) (.*)", message, re.DOTALL):
        flags = re.findall(r"(?:^|\s)(--?[A-Za-z][\w-]*)", match[2])
        return f"{match[1]} {' '.join(flags) or 'a value without a flag'}"
    return re.sub(r"(ambiguous option: [^=\s]*)=.*( could match)", r"\1\2", message)
