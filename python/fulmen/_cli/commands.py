"""`fulmen convert` and `fulmen evaluate`, which hand their flags to fulmen.hf."""

from typing import Any

import transformers

from .. import hf
from ..hf._conversion import require_extra, verdict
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
        report = hf.convert(**options, training_arguments=flags.training_arguments(rest))
        return _exit_if_failed([] if report is None else [report])
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    from ..hf._conversion import evaluation
    from ..hf._conversion.options import SharedOptions

    topks, out = options.pop("topk", []), options.pop("out", None)
    return _exit_if_failed(evaluation.run(SharedOptions(**options), topks, out))


def _exit_if_failed(reports: list[dict[str, Any]]) -> None:
    if reports and all(verdict.grades(report)["fails"] for report in reports):
        raise SystemExit("error: the verdict is that the model fails")
