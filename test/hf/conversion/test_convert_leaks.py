"""People publish the command's folder, and keep files of their own beside its reports."""

import json

import pytest
from conversions import QUICK, command, refusal, weights_in  # noqa: F401
from fulmen import _cli
from fulmen.hf._conversion import folder, stages

SECRET = "s3cr3t-value"
# ruff: noqa: F811


def assert_publishable(out, *private):
    files = [path for path in out.rglob("*") if path.is_file()]
    assert files
    for path in files:
        assert not [text for text in private if str(text).encode() in path.read_bytes()], path


@pytest.mark.parametrize("flags", [[], ["--lora=2", "--tune-steps=2"]])
def test_no_file_holds_a_secret_or_a_path(command, tmp_path, monkeypatch, capsys, flags):
    publish = folder.publish

    def look_first(result, out):  # a run that is killed here leaves all this behind
        assert_publishable(out, SECRET, tmp_path)
        publish(result, out)

    monkeypatch.setattr(folder, "publish", look_first)
    private = [f"--hub_token={SECRET}", f"--run_name={tmp_path}", "--save_steps=1"]
    _cli.main(command(*QUICK, *flags, *private))
    assert_publishable(tmp_path / "out", SECRET, tmp_path)
    _cli.main(command(*QUICK, *flags, private[2]))  # a token is no setting
    assert refusal(command(*QUICK, f"--optim_args=a={tmp_path}")).endswith("args has changed")
    assert SECRET not in "".join(capsys.readouterr())


def test_an_older_record_is_refused_and_not_quoted(command, tmp_path):
    clear = {"the model": str(tmp_path), "--hub_token": SECRET, "the data's checksum": "0a"}
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "convert.json").write_text(json.dumps(clear))
    message = refusal(command(*QUICK))
    assert "is not from this version" in message and SECRET not in message


def test_no_message_holds_a_secret(command, tmp_path, capsys):
    evaluate = ["evaluate", str(tmp_path / "llama"), "--data=x.txt"]
    for arguments in (
        command("--hub_tokn", SECRET),
        command(f"--hub_tokn={SECRET}"),
        [*evaluate, "--hub_token", SECRET],
        [*evaluate, f"--to={SECRET}"],
        command(data=f"https://me:{SECRET}@localhost/x.jsonl"),
        command(data=f"https://localhost/x?signature={SECRET}&name=x.jsonl"),
    ):
        assert SECRET not in refusal(arguments) + refusal([*arguments, "--debug"])
    assert SECRET not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("name", "content"),
    [("report.json", b'{"mine": 1}'), ("report.json", b"[\xff"), ("report.png", b"mine")],
)
def test_evaluate_replaces_only_its_own_report(command, tmp_path, name, content):
    _cli.main(command(*QUICK))
    evaluate = ["evaluate", str(tmp_path / "out"), f"--data={tmp_path}/data.jsonl"]
    evaluate += ["--eval-sequences=1", f"--out={tmp_path}"]
    (tmp_path / name).write_bytes(content)
    assert f"its {name} was not written by fulmen" in refusal(evaluate)
    assert (tmp_path / name).read_bytes() == content
    (tmp_path / name).rename(tmp_path / "report.partial")
    _cli.main(evaluate)
    _cli.main(evaluate)
    assert (tmp_path / "report.partial").read_bytes() == content


def test_convert_keeps_a_file_that_was_added_meanwhile(command, tmp_path, monkeypatch):
    train, own = stages.warm_up, tmp_path / "out" / "report.json"
    monkeypatch.setattr(stages, "warm_up", lambda *x: (own.write_text("mine"), train(*x))[1])
    assert "its report.json was not written by fulmen" in refusal(command(*QUICK))
    assert own.read_text() == "mine"
    monkeypatch.setattr(stages, "warm_up", train)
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
