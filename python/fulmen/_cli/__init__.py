"""The `fulmen` command. docs/convert.md is the guide."""

import sys
import traceback
from collections.abc import Sequence
from importlib.util import find_spec

from .secrets import redacted


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if not arguments:
        from . import self_check

        return self_check.run()
    if find_spec("transformers") is None:
        raise SystemExit("error: this needs transformers: pip install 'fulmen[convert]'")
    from ..hf._conversion.errors import first_line
    from . import commands

    try:
        return commands.run(arguments)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except Exception as error:
        if "--debug" in arguments:
            print(redacted(traceback.format_exc()), file=sys.stderr)
        raise SystemExit(f"error: {redacted(first_line(error))}") from None
