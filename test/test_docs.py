"""The manual's Python blocks run, and its links lead somewhere."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import fulmen
import pytest
import transformers
from tiny_models import save_with_tokenizer, tiny

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOR_TORCHRUN = ROOT / "docs" / "distributed.md"


def script_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", sorted({*PAGES} - {FOR_TORCHRUN}), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A folder by the model's name stands in for the download.
    save_with_tokenizer(tiny("gpt2", max_position_embeddings=1024), "distilbert/distilgpt2")
    assert transformers.AutoConfig.from_pretrained("distilbert/distilgpt2").vocab_size == 256
    exec(script_of(page), {})


def test_the_code_for_two_ranks_runs(tmp_path):
    (tmp_path / "page.py").write_text(script_of(FOR_TORCHRUN))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert subprocess.call([*torchrun, *options, "page.py"], cwd=tmp_path, timeout=300) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_every_public_argument_is_in_the_manual():
    manual = "\n".join(page.read_text("utf-8") for page in PAGES)
    code = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))))
    missing = set()
    for module in (fulmen, fulmen.nn, fulmen.hf, fulmen.distributed):
        for name in set(module.__all__) - {
            "Indexers",
            "LayerInputs",
            "SparseAttentionOutput",
        }:  # users do not make these
            value = getattr(module, name)
            for function in (value, getattr(value, "forward", None)):
                names = (
                    {name, *inspect.signature(function).parameters} if callable(function) else ()
                )
                missing |= {f"{name}: {word}" for word in set(names) - code - {"self"}}
    assert not missing


@pytest.mark.parametrize(
    ("example", "printed"),
    [
        ("long_matmul", r"fulmen.addmm +relative error \d.\de-0[78]"),
        ("repeat_rows", r"\[3\., 3\.\]"),
    ],
)
def test_short_example(example, printed, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"))
    assert re.search(printed, capsys.readouterr().out)
