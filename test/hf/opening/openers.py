"""Opens saved folders in every way, each in a new process, for test_every_opener.py.

Usage: openers.py ROOT NAME...  It writes ROOT/<name>.<way>.json: a loss, or an error's text.
"""

import gc
import json
import os
import sys
from pathlib import Path

import lm_eval.models.huggingface
import lm_eval.tasks
import peft
import torch
import trl.trainer.utils
from transformers import AutoModelForCausalLM, LlamaForCausalLM, pipeline

ROOT = Path(sys.argv[1])
IDS = torch.arange(1, 41)[None] * 5


def loss(model):
    with torch.no_grad():
        return model.eval()(IDS, labels=IDS).loss.item()


def saved_again(folder):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(f"{folder}-again")
    return AutoModelForCausalLM.from_pretrained(f"{folder}-again")


def stranger(folder):
    """The last one imports fulmen."""
    base = AutoModelForCausalLM.from_pretrained(ROOT / "base")
    ways = {
        "auto": lambda: AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False),
        "own class": lambda: LlamaForCausalLM.from_pretrained(folder),
        "PeftModel": lambda: peft.PeftModel.from_pretrained(base, folder),
        "AutoPeftModel": lambda: peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        "load_adapter": lambda: base.load_adapter(folder),
        "trusted": lambda: AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True),
    }
    assert "fulmen" not in sys.modules
    return {name: attempt(way) for name, way in ways.items()}


def user(folder):
    import fulmen.hf

    ways = {
        "fulmen": lambda: fulmen.hf.from_pretrained(folder),
        "auto": lambda: AutoModelForCausalLM.from_pretrained(folder),
        "pipeline": lambda: pipeline("text-generation", folder).model,
        "TRL": lambda: trl.trainer.utils.create_model_from_path(folder),
        "saved again": lambda: saved_again(folder),
        "own class": lambda: LlamaForCausalLM.from_pretrained(folder),
    }
    return {name: attempt(way) for name, way in ways.items()}


def harness(folder):
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(ROOT / "task.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "byte_perplexity"}],
    }
    assert "fulmen" not in sys.modules
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    arguments = {"pretrained": folder, "trust_remote_code": True}
    results = lm_eval.simple_evaluate("hf", arguments, [task], device="cpu", task_manager=manager)
    return results["results"]["local"]["byte_perplexity,none"]


def attempt(way):
    try:
        return loss(way())
    except Exception as error:
        return f"{type(error).__name__}: {error}"


torch.set_num_threads(1)
gc.freeze()  # or else each child copies the parent's memory
jobs = [(name, way) for name in sys.argv[2:] for way in (stranger, user)]
for name, way in [*jobs, (sys.argv[2], harness)]:
    if os.fork() == 0:  # saves each the seconds that the imports above take
        (ROOT / f"{name}.{way.__name__}.json").write_text(json.dumps(way(str(ROOT / name))))
        os._exit(0)
    assert os.wait()[1] == 0
