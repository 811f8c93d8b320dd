"""What the tests of `fulmen convert` share. A test file imports the fixtures that it uses."""

import json

import datasets
import pytest
import safetensors.torch
from fulmen import _cli
from fulmen._cli import commands
from fulmen.hf._conversion import picture, stages
from tiny_models import save_with_tokenizer, tiny

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or else reading a local file goes online

TEXTS = [
    f'{i}: "NA", é; ' + " ".join(str(i * j % 23) for j in range(12 + i % 30)) for i in range(40)
]
SMALL = ["--tokens=64", "--topk=8", "--warmup-steps=6", "--tune-steps=4", "--eval-sequences=2"]
QUICK = ["--warmup-steps=2", "--tune-steps=0"]


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Makes the arguments. It saves the model first, and leaves out the slow picture and the exit
    status of a random model's verdict."""
    write_lines(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS])
    monkeypatch.setattr(picture, "draw", lambda path, report: path.touch())
    monkeypatch.setattr(commands, "_exit_if_failed", lambda reports: None)

    def arguments(*flags, model="llama", out="out", data=tmp_path / "data.jsonl"):
        if not (tmp_path / model).exists():
            save_with_tokenizer(tiny(model), tmp_path / model)
        files = [f"--data={data}", f"--out={tmp_path / out}"]
        return ["convert", str(tmp_path / model), *files, *SMALL, *flags]

    return arguments


def refusal(arguments):
    with pytest.raises(SystemExit, match="^error: .*$") as error:
        _cli.main(arguments)
    return str(error.value)


def weights_in(path):
    files = map(safetensors.torch.load_file, sorted(path.glob("model*.safetensors")))
    return {name: t for file in files for name, t in file.items()}


def report_in(path):
    def not_strict(name):
        raise ValueError(name)

    return json.loads((path / "report.json").read_text(), parse_constant=not_strict)


@pytest.fixture
def steps(monkeypatch):
    """The stage of each training step that runs."""
    taken, real = [], stages.StageTrainer.training_step

    def noting(trainer, *arguments):
        taken.append(trainer.args.output_dir.rpartition("/")[2].partition("-")[0])
        return real(trainer, *arguments)

    monkeypatch.setattr(stages.StageTrainer, "training_step", noting)
    return taken


def decoded(tokenizer, ids):
    """The small models' tokenizer has no decoder."""
    return "".join(tokenizer.convert_ids_to_tokens(ids)).replace("Ġ", " ")
