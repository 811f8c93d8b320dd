"""People publish the command's folder, and keep files of their own beside its reports."""

import json

import pytest
from fulmen import _cli
from fulmen._cli import folder, stages
from test_convert import command, inputs, weights_in  # noqa: F401  (fixtures)

SECRET = "s3cr3t-value"
QUICK = ["--warmup-steps=2", "--tune-steps=0"]
# ruff: noqa: F811


def refusal(arguments):
    with pytest.raises(SystemExit, match="^error: ") as error:
        _cli.main(arguments)
    return str(error.value)


def assert_publishable(out, *private):
    files = [path for path in out.rglob("*") if path.is_file()]
    assert files
    for path in files:
        assert not [text for text in private if str(text).encode() in path.read_bytes()], path


@pytest.mark.parametrize("flags", [[], ["--lora=2", "--tune-steps=2"]])
def test_no_file_holds_a_secret_or_a_path(command, inputs, tmp_path, monkeypatch, capsys, flags):
    publish = folder.publish

    def look_first(result, out):  # a run that is killed here leaves all this behind
        assert_publishable(out, SECRET, inputs, tmp_path)
        publish(result, out)

    monkeypatch.setattr(folder, "publish", look_first)
    private = [f"--hub_token={SECRET}", f"--run_name={tmp_path}", "--save_steps=1"]
    _cli.main(command(*QUICK, *flags, *private))
    assert_publishable(tmp_path / "out", SECRET, inputs, tmp_path)
    _cli.main(command(*QUICK, *flags, *private[1:]))  # a token is no setting
    assert "--run_name has changed" in refusal(command(*QUICK, *flags, private[2]))
    assert SECRET not in "".join(capsys.readouterr())


def test_settings_that_were_written_in_the_clear_resume_and_are_cleaned(command, inputs, tmp_path):
    _cli.main(command(*QUICK))
    path = tmp_path / "out" / folder.SETTINGS
    clear = {"the model": str(inputs / "llama"), "--hub_token": SECRET}
    for arguments in (command(*QUICK), command(*QUICK, model="gpt2")):
        path.write_text(json.dumps(json.loads(path.read_text()) | clear))
        if "gpt2" in arguments[1]:
            assert refusal(arguments).endswith("the model has changed")
        else:
            _cli.main(arguments)
        assert_publishable(tmp_path / "out", SECRET, inputs)


def test_no_message_holds_a_secret(command, inputs):
    evaluate = ["evaluate", str(inputs / "llama"), "--data=x.txt"]
    for arguments in (
        command("--hub_tokn", SECRET),
        command(f"--hub_tokn={SECRET}"),
        [*evaluate, "--hub_token", SECRET],
        [*evaluate, f"--to={SECRET}"],
        command(data=f"https://me:{SECRET}@localhost/x.jsonl"),
        command(data=f"https://localhost/x?signature={SECRET}&name=x.jsonl"),
    ):
        assert SECRET not in refusal(arguments)


@pytest.mark.parametrize(
    ("name", "content"),
    [("report.json", b'{"mine": 1}'), ("report.json", b"[\xff"), ("report.png", b"mine")],
)
def test_evaluate_replaces_only_its_own_report(command, inputs, tmp_path, name, content):
    _cli.main(command(*QUICK))
    evaluate = ["evaluate", str(tmp_path / "out"), f"--data={inputs}/data.jsonl"]
    evaluate += ["--eval-sequences=1", f"--out={tmp_path}"]
    (tmp_path / name).write_bytes(content)
    assert f"its {name} was not written by fulmen" in refusal(evaluate)
    assert (tmp_path / name).read_bytes() == content
    (tmp_path / name).rename(tmp_path / "report.partial")
    _cli.main(evaluate)
    _cli.main(evaluate)
    assert (tmp_path / "report.partial").read_bytes() == content


def test_convert_keeps_a_file_that_was_added_meanwhile(command, tmp_path, monkeypatch):
    train, own = stages.train, tmp_path / "out" / "report.json"
    monkeypatch.setattr(stages, "train", lambda t: (own.write_text("mine"), train(t))[1])
    assert "its report.json was not written by fulmen" in refusal(command(*QUICK))
    assert own.read_text() == "mine"
    monkeypatch.undo()
    own.unlink()
    _cli.main(command(*QUICK))
    assert weights_in(tmp_path / "out")


def test_a_finished_folder_that_has_lost_a_part(command, tmp_path):
    _cli.main(command(*QUICK))
    for name in ("model.safetensors", "tokenizer_config.json", "report.json"):
        path = tmp_path / "out" / name
        content = path.read_bytes()
        path.unlink()
        assert f"its {name} is missing" in refusal(command(*QUICK))
        path.write_bytes(content)
    weights = tmp_path / "out" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    assert "cannot use the finished run" in refusal(command(*QUICK))
