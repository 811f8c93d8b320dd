"""The manual's code runs, its links lead somewhere, and its reference is whole."""

import doctest
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import fulmen
import pytest
import torch
import transformers
from tiny_models import save_with_tokenizer, tiny

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOR_TORCHRUN = ROOT / "docs" / "distributed.md"


def script_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


MODULES = fulmen, fulmen.nn, fulmen.hf, fulmen.distributed
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if callable(getattr(module, name))
}


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """A folder by the model's name stands in for the download."""
    monkeypatch.chdir(tmp_path)
    save_with_tokenizer(tiny("gpt2", max_position_embeddings=1024), "distilbert/distilgpt2")
    assert transformers.AutoConfig.from_pretrained("distilbert/distilgpt2").vocab_size == 256


@pytest.mark.parametrize(
    "page", [x for x in PAGES if x != FOR_TORCHRUN and script_of(x)], ids=lambda page: page.name
)
def test_the_code_runs(page, downloaded):
    exec(script_of(page), {})


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if ">>>" in x.__doc__])
def test_the_docstrings_example(name, downloaded):
    names = {"fulmen": fulmen, "torch": torch, "transformers": transformers}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


@pytest.mark.slow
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


def test_the_reference_has_every_public_name_and_argument():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs/reference").iterdir())
    assert set(re.findall(r"::: (.*)", pages)) == set(PUBLIC)
    made_by_fulmen = "Indexers", "LayerInputs", "SparseAttentionOutput", "nn.Linear"
    functions = [x for name, x in PUBLIC.items() if not name.endswith(made_by_fulmen)]
    functions += [fulmen.nn.SparseAttention.forward, fulmen.nn.LightningIndexer.forward]
    for function in functions:
        described = set(re.findall(r"^ +\**(\w+): ", function.__doc__, re.MULTILINE))
        assert set(inspect.signature(function).parameters) - {"self"} <= described, function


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
