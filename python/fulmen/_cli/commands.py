"""`fulmen convert` and `fulmen evaluate`, which hand their flags to fulmen.hf."""

import transformers

from .. import hf
from ..hf._conversion import require_extra
from . import flags


def run(arguments: list[str]) -> None:
    parser = flags.make_parser()
    parsed, rest = parser.parse_known_args(arguments)
    options = vars(parsed)
    options.pop("debug", None)
    require_extra()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if options.pop("command") == "convert":
        hf.convert(**options, training_arguments=flags.training_arguments(rest))
        return
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    from ..hf._conversion import evaluation
    from ..hf._conversion.options import SharedOptions

    topks, out = options.pop("topk", []), options.pop("out", None)
    evaluation.run(SharedOptions(**options), topks, out)
