"""Keeps tokens and passwords out of what the command prints."""

import re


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
