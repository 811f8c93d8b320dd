"""What a conversion says before it starts."""

from .data.corpus import Corpus
from .data.sequences import Sequences
from .plan import Plan
from .report import schedule

NAMES_SHOWN = 3


def of_data(corpus: Corpus) -> list[tuple[str, str]]:
    source = corpus.source
    where = f" in {counted(source.files, 'file')}" if source.files else ""
    where = ", from the start of a shuffled stream" if source.is_stream else where
    lines = [("data", counted(corpus.documents, "document") + where)]
    for why, names in source.left_out.items():
        more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
        lines.append(("left out", f"{', '.join(names[:NAMES_SHOWN])}{more}: {why}"))
    if corpus.empty_rows:
        lines.append(("left out", f"{counted(corpus.empty_rows, 'row')}: empty"))
    return lines


def of_plan(plan: Plan) -> list[tuple[str, str]]:
    options, corpus, config = plan.options, plan.corpus, plan.config
    share = f"{corpus.drawn_size / corpus.size:.1%} of the data"
    lines = of_data(corpus)
    drawn = f"{corpus.drawn_tokens:,} tokens"
    lines.append(("drawn", drawn if corpus.source.is_stream else f"{drawn}, {share}"))
    lines.append(("held out", f"{len(plan.held_out):,} tokens"))

    def stage(steps: int, data: Sequences) -> str:
        epochs = len(data) * plan.tokens / data.packed.size
        size = len(data) // steps
        return f"{counted(steps, 'step')} of {size} × {plan.tokens} tokens, {epochs:.1f} epochs"

    if options.warmup_steps:
        lines.append(("warm-up", stage(options.warmup_steps, plan.warm_up)))
    if options.tune_steps:
        lora = f", with LoRA of rank {options.lora}" if options.lora else ""
        lines.append(("tuning", stage(options.tune_steps, plan.tuning) + lora))
    size = sum(p.numel() for p in plan.indexers.parameters())
    heads = f"{counted(config.num_heads, 'head')} of {config.head_dim} channels"
    lines.append(("indexers", f"{len(plan.indexers.layers)} with {heads}, {size:,} weights"))
    unit = plan.indexers.family.tokens_per_topk
    topk = f"{config.topk * unit} of {plan.context} tokens"
    if plan.short_config != config:
        topk += f"; {plan.short_config.topk * unit} in training and in the figures at {plan.tokens}"
    lines.append(("top-k", topk))
    lengths = [n for n, _ in schedule(plan.tokens, plan.context, plan.short_config, config, unit)]
    if skipped := [str(n) for n in lengths if n > len(plan.held_out)]:
        lines.append(
            ("skipped", f"figures at {', '.join(skipped)} tokens: too little held-out text")
        )
    return lines


def show(lines: list[tuple[str, str]]) -> None:
    print("\n".join(f"{name:<10}{text}" for name, text in lines), flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
