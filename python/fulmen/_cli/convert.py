"""`fulmen convert`: warms up indexers, tunes the sparse model, and measures it."""

import shutil
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState

from .. import hf
from ..hf._attach import attached_to
from ..hf._evaluate import probe_distances
from ..hf._families import family_of
from ..hf._saving.pretrained import open_model
from . import folder, report, stages
from .documents import documents
from .errors import one_line
from .loading import open_tokenizer, sequence_length
from .sequences import Corpus, TrainingSequences
from .sharded import merged, reshard

# For new indexers, and for those that have been trained before.
NEW_LR, TRAINED_LR = 5e-3, 1e-4
WIDEST_HEAD = 256


def run(options: Namespace) -> None:
    out, work = options.out, options.out / folder.WORK
    given = stages.trainer_options(options.trainer_arguments)
    with one_line("cannot use these arguments"):
        engine = stages.training_arguments(work, 1, given)
        if options.fsdp and engine.world_size == 1:
            raise ValueError("--fsdp needs several processes: launch with torchrun")
        if options.indexer_lr is not None and not 0 < options.indexer_lr < 1:
            raise ValueError(f"--indexer-lr should lie between 0 and 1, got {options.indexer_lr}")
    with one_line(f"cannot write to {out}"):
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()

    tokenizer = open_tokenizer(options)
    with one_line(f"cannot use {options.model}"):
        # Small updates would vanish in weights of 16 bits.
        narrow = engine.device.type != "cpu" and (options.lora or not options.tune_steps)
        loading: Any = {"dtype": "auto" if narrow else torch.float32}
        if options.fsdp:
            loading["distributed_config"] = {"fsdp_size": engine.world_size}
        model = open_model(options.model, **loading)
        if hasattr(model, "merge_and_unload"):
            model = model.merge_and_unload()
        tokens = sequence_length(options, model.config.get_text_config())
        transformers.set_seed(engine.seed)
        indexers, is_new = _indexers(model, options, tokens)
        (model if options.fsdp else model.to(engine.device)).requires_grad_(False)
        with torch.no_grad():
            model(torch.zeros(1, 2, dtype=torch.long, device=engine.device), use_cache=False)
    reach = indexers.topk_tokens
    if reach >= tokens:
        raise SystemExit(f"error: the top-k, {reach} tokens, should be below --tokens, {tokens}")
    if is_new and not options.warmup_steps:
        raise SystemExit("error: new indexers need --warmup-steps of at least 1")

    per_step = engine.train_batch_size * engine.gradient_accumulation_steps * engine.world_size
    warm_up = range(options.warmup_steps * per_step)
    tuning = range(len(warm_up), len(warm_up) + options.tune_steps * per_step)
    with one_line(f"cannot use {options.data}"):
        enough = max(tuning.stop + 2 * options.eval_sequences, 10 * options.eval_sequences) * tokens
        corpus = Corpus(documents(options.data, options.column, tokenizer), enough, out)
        training, held_out = corpus.split(tokens, options.eval_sequences)
        training.are_apart = held_out.are_apart = indexers.family.takes_packing
        if training.longest_document() <= reach:
            raise ValueError(
                f"no document is longer than the top-k, {reach} tokens, so there is "
                "nothing to select"
            )

    own = {
        f"--{k.replace('_', '-')}": v
        for k, v in vars(options).items()
        if k not in ("command", "out", "model", "data", "trainer_arguments")
    }
    settings = {"the model": options.model, **own, "--tokens": tokens, "--topk": indexers.topk}
    settings |= {f"--{name}": str(value) for name, value in given.items()}
    settings |= {
        "the number of processes": engine.world_size,
        "the data's checksum": corpus.fingerprint(),
    }
    with engine.main_process_first(local=False), one_line(f"cannot write to {out}"):
        folder.claim(out, settings, engine.should_save)

    if not folder.is_finished(out):
        repeats = None if options.no_repeats else reach
        reserved = probe_distances(tokens, reach)[1]
        conversion = _Conversion(
            model,
            options,
            given,
            held_out.batches(),
            options.indexer_lr or (NEW_LR if is_new else TRAINED_LR),
        )
        conversion.warm_up(TrainingSequences(training, warm_up, engine.seed, repeats, reserved))
        conversion.tune(TrainingSequences(training, tuning, engine.seed))
        if conversion.takes_part:
            conversion.finish(tokenizer)
    if engine.should_save:
        with one_line(f"cannot use the finished run in {out}"):
            folder.check_result(out)
        shutil.rmtree(work, ignore_errors=True)
        print(report.summary(folder.read_json(out / folder.REPORT)))
        print(f"Wrote the model, report.json and report.png to {out}")


def _indexers(model: Any, options: Namespace, tokens: int) -> tuple[hf.Indexers, bool]:
    """And whether they are new."""
    indexers, sizes = attached_to(model), (options.num_heads, options.head_dim)
    is_new = indexers is None and family_of(model).makes_indexers
    if is_new:
        num_heads, head_dim = default_sizes(model.config.get_text_config(), *sizes)
        indexers = hf.attach(
            model, num_heads=num_heads, head_dim=head_dim, topk=min(tokens // 8, 2048)
        )
    elif any(sizes):
        raise ValueError("it has indexers already, so --num-heads and --head-dim do not apply")
    indexers = indexers or hf.attach(model)
    indexers.topk = options.topk or indexers.topk
    return indexers, is_new


def default_sizes(config: Any, num_heads: int | None, head_dim: int | None) -> tuple[int, int]:
    """A quarter of the attention's Ha · (Da + Dv), in wide heads: narrow ones lose distant keys."""
    heads = config.num_attention_heads
    budget = heads * 2 * (getattr(config, "head_dim", None) or config.hidden_size // heads) // 4
    num_heads = num_heads or max(budget // (head_dim or WIDEST_HEAD), min(2, budget))
    width = max(budget // num_heads, 1)
    return num_heads, head_dim or (min(width // 8 * 8, WIDEST_HEAD) if width >= 8 else width)


class _Conversion:
    """Each stage goes on from its last checkpoint, which for a finished one is its end."""

    def __init__(
        self,
        model: Any,
        options: Namespace,
        given: dict[str, Any],
        held_out: list[Any],
        indexer_lr: float,
    ) -> None:
        self.model, self.options, self.given = model, options, given
        self.held_out, self.indexer_lr = held_out, indexer_lr
        self.indexers, self.work = hf.indexers_of(model), Path(options.out, folder.WORK)
        self.logs: dict[str, Any] = {}
        self.is_writer = PartialState().is_main_process
        self.takes_part = self.is_writer or options.fsdp  # in measuring and saving
        for module in model.modules():  # dropout would blur the teacher
            if isinstance(module, torch.nn.Dropout):
                module.p = 0

    def train(self, name: str, model: Any, steps: int, data: Any, lr: float, **more: Any) -> None:
        arguments = stages.training_arguments(self.work / name, steps, more | self.given)
        use_cache = getattr(model.config, "use_cache", True)
        self.logs[name] = stages.train(stages.make_trainer(name, model, arguments, data, lr))
        model.config.use_cache = use_cache  # Trainer turns it off, and it would be saved so

    def warm_up(self, data: TrainingSequences) -> None:
        if self.options.warmup_steps:
            self.indexers.stage = "warmup"
            self.train("warmup", self.model, self.options.warmup_steps, data, self.indexer_lr)
        self.indexers.stage = "sparse"

    def tune(self, data: TrainingSequences) -> None:
        options, path = self.options, self.work / "before_tuning.json"
        if not options.tune_steps:
            return
        is_measured = path.exists()
        PartialState().wait_for_everyone()  # so that all ranks see the same
        if self.takes_part and not is_measured:
            perplexity = hf.evaluate(self.model, self.held_out, parts=["perplexity"])
            if self.is_writer:
                self.work.mkdir(exist_ok=True)
                folder.write_json(path, perplexity)
        reshard(self.model)
        transformers.set_seed(self.given.get("seed", 42))
        if not options.lora:
            self.model.requires_grad_()
            self.train("tune", self.model, options.tune_steps, data, self.indexer_lr / 10)
            return
        import peft

        lora = peft.LoraConfig(
            r=options.lora,
            lora_alpha=2 * options.lora,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
        model = peft.get_peft_model(self.model, lora)
        self.train(
            "tune", model, options.tune_steps, data, self.indexer_lr / 10, learning_rate=2e-4
        )
        self.model = merged(model) if options.fsdp else model.merge_and_unload()

    def finish(self, tokenizer: Any) -> None:
        reshard(self.model)
        results = report.measure(self.model, self.held_out)
        tuned = results["perplexity"]["sparse"] if self.options.tune_steps else None
        results |= folder.read_json(self.work / "before_tuning.json") or {}
        results["perplexity"]["sparse_tuned"] = tuned
        result = self.work / "result"
        if self.is_writer:
            shutil.rmtree(result, ignore_errors=True)
        reshard(self.model)
        self.model.save_pretrained(result)
        if not self.is_writer:
            return
        tokenizer.save_pretrained(result)
        report.write(result, results | {"training": self.logs})
        with one_line(f"cannot write to {self.options.out}"):
            folder.publish(result, self.options.out)
