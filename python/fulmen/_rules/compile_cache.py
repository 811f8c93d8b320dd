"""Keeps the compiler from reusing a graph that another build of fulmen traced.

A cached graph holds that build's private operators and backward passes, and the cache's own key
sees only the public call.
"""

import hashlib
from functools import cache
from pathlib import Path

import torch


@cache
def _tag() -> str:
    digest, rules = hashlib.sha256(), Path(__file__).parent
    for path in (rules.with_name("_C.so"), *sorted(rules.glob("*.py"))):
        digest.update(path.read_bytes())
    return f"+fulmen-{digest.hexdigest()[:16]}"


def tag_cache_key() -> bool:
    """The library calls this before each trace, as users may set a tag of their own."""
    if _tag() not in torch.compiler.config.cache_key_tag:
        torch.compiler.config.cache_key_tag += _tag()
    return True
