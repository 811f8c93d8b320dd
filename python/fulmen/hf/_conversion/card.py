"""The model card. It names no local path, and nothing of the data but its size."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from .folder import PICTURE, REPORT
from .plan import Plan
from .verdict import figures, verdict

CARD = """\
---
library_name: transformers
{base_field}tags: [fulmen, sparse-attention]
---

# {base}, with sparse attention

`fulmen convert` made this model for prompts of up to {context} tokens. In each layer, an indexer
selects {topk} keys for a query to attend to, and a sample of up to {tail} stands for the others.

## How to open it

It needs the `fulmen` package. The `Auto` classes also open it, with `trust_remote_code=True`.

```python
import fulmen.hf, transformers

folder = "."  # or this model's name on the hub
model = fulmen.hf.from_pretrained(folder)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
```

## Figures

{verdict}

```text
{figures}
```

![The report]({picture})

They are from held-out text, and `{report}` has them all. A window keeps only the first and the
latest keys. The speeds are rough: each prompt was timed once, on the machine that made the model.

## Settings

| setting | value |
|---|---|
{settings}
"""


def text(plan: Plan, report: dict[str, Any]) -> str:
    options, is_local = plan.options, Path(plan.options.model).exists()
    settings = {
        "tokens": plan.tokens,
        "warmup_steps": options.warmup_steps,
        "tune_steps": options.tune_steps,
        "lora": options.lora,
        "indexer_lr": plan.indexer_lr,
        "seed": plan.engine.seed,
        **asdict(plan.config.resolved()),
    }
    return CARD.format(
        base_field="" if is_local else f"base_model: {options.model}\n",
        base=f"A {plan.model.config.model_type} model" if is_local else options.model,
        context=plan.context,
        topk=plan.indexers.topk_tokens,
        tail=plan.config.resolved().tail,
        verdict=" ".join(verdict(report)),
        figures="\n".join(figures(report)),
        picture=PICTURE,
        report=REPORT,
        settings="\n".join(f"| `{name}` | {value} |" for name, value in settings.items()),
    )
