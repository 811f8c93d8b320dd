"""A conversion from start to end."""

import math
import shlex
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..._format.folders import is_finished
from .._evaluation import evaluate, sparse_perplexity
from . import card, dry_run, folder, record, report, saving, stages, summary
from .errors import one_line
from .options import Options
from .plan import Plan
from .verdict import figures, verdict


def run(options: Options) -> dict[str, Any] | None:
    plan, out = Plan(options), options.out
    is_writer = plan.engine.should_save
    with tempfile.TemporaryDirectory() as scratch:
        with one_line("cannot use these arguments"):
            stages.rehearse(plan, Path(scratch))
        if is_writer:
            summary.show(summary.of_plan(plan))
        if options.dry_run:
            estimates = dry_run.estimates(plan, Path(scratch))
            if is_writer:
                summary.show(estimates)
            return None

    settings = plan.record()
    with ExitStack() as stack:
        if is_writer:
            with one_line(f"cannot write to {out}"):
                stack.enter_context(folder.locked(out))
                record.claim(out, settings)
        plan.engine.distributed_state.wait_for_everyone()
        if not is_finished(out):
            results = _train(plan, settings)
            if is_writer or options.fsdp:  # a sharded model needs every rank for any call
                _finish(plan, results)
    if not is_writer:
        return None
    with one_line(f"cannot use the finished run in {out}"):
        folder.check_result(out)
        results = folder.read_json(out / folder.REPORT)
        print(*figures(results), *verdict(results), sep="\n")
    print(f"Wrote the model, its card and the report to {out}. To try it on other text:")
    print(f"  fulmen evaluate {shlex.quote(str(out))} --data FILE")
    return results


def _train(plan: Plan, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the parts of the report that the stages give."""
    options, logs = plan.options, {}
    batches = report.batches_of(plan.held_out, plan.tokens, options.eval_sequences)

    path = record.warm_up_folder(options.out)
    with stages.discarded_if_failed(path, plan.engine):
        if options.warmup_steps:
            logs["warmup"] = stages.warm_up(plan, options.arguments(path, options.warmup_steps))
        before = evaluate(plan.model, batches, parts=["perplexity"])["perplexity"]
        before["sparse_tuned"] = None
        if not math.isfinite(before["sparse"]):
            raise stages.TrainingFailed("fulmen.hf: the sparse model's perplexity is not finite")

    path = record.tuning_folder(options.out, settings)
    with stages.discarded_if_failed(path, plan.engine):
        if options.tune_steps:
            logs["tune"] = stages.tune(plan, options.arguments(path, options.tune_steps))
            saving.round_to(plan.model, plan.dtypes)
            before["sparse_tuned"] = after = sparse_perplexity(plan.model, batches)
            if not after <= 2 * before["sparse"]:
                raise stages.TrainingFailed(
                    f"fulmen.hf: the tuning took the perplexity from {before['sparse']:.4g} to "
                    f"{after:.4g}: try a lower --learning_rate, which keeps the warm-up"
                )
    return {"perplexity": before, "training": logs}


def _finish(plan: Plan, from_training: dict[str, Any]) -> None:
    options, is_writer = plan.options, plan.engine.should_save
    plan.indexers.stage = "sparse"
    saving.cast_to(plan.model, plan.dtypes)
    with one_line("cannot measure the model"):
        results = report.measure(
            plan.model.eval(),
            plan.tokenizer,
            plan.held_out,
            tokens=plan.tokens,
            context=plan.context,
            short=plan.short_config,
            saved=plan.config,
            most=options.eval_sequences,
            known=from_training,
        )
    result = options.out / folder.WORK / "result"
    with one_line(f"cannot write to {options.out}"):
        if is_writer:
            shutil.rmtree(result, ignore_errors=True)
            result.mkdir()
        saving.save(plan.model, plan.dtypes, result, is_writer)
        if is_writer:
            plan.tokenizer.save_pretrained(result)
            report.write(result, results)
            (result / folder.CARD).write_text(card.text(plan, results), "utf-8")
            folder.publish(result, options.out)
