"""Text for the examples. As a script, it prints the built-in text."""

import re
import sys
from pydoc_data.topics import topics


def python_manual() -> str:
    """The prose of Python's built-in help. Topics overlap, and a repeat would leak into the
    held-out text."""
    paragraphs = (p for topic in topics.values() for p in re.split(r"\n\s*\n", topic))
    flowed = (" ".join(paragraph.split()) for paragraph in paragraphs)
    prose = (p for p in flowed if len(p) > 40 and sum(map(str.isalpha, p)) > 0.65 * len(p))
    return "\n\n".join(dict.fromkeys(prose))


if __name__ == "__main__":
    sys.stdout.buffer.write(python_manual().encode())
