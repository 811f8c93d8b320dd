"""`vllm serve` answers the openai client as fulmen.hf would."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
import transformers
from fulmen import hf
from tokenizers import decoders

NEW = 18


@contextmanager
def server(folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--dtype", "float32", "--kv-cache-memory-bytes", str(2**30)]
    process = subprocess.Popen(command, env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    try:
        for _ in range(600):
            assert process.poll() is None
            try:
                client.models.list()
                break
            except openai.APIConnectionError:
                time.sleep(1)
        yield client
    finally:
        process.terminate()
        process.wait(60)


def answer(model, tokenizer, question, is_chat=True):
    messages = [{"role": "user", "content": question}]
    template = {"add_generation_prompt": True, "return_tensors": "pt"}
    inputs = (
        tokenizer.apply_chat_template(messages, **template)
        if is_chat
        else tokenizer(question, return_tensors="pt")
    )
    ids = model.generate(**inputs, max_new_tokens=NEW, do_sample=False)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def ask(client, folder, question, is_chat=True, stream=False):
    options = {"model": str(folder), "temperature": 0, "max_tokens": NEW, "stream": stream}
    if not is_chat:
        reply = client.completions.create(prompt=question, **options)
        return "".join(part.choices[0].text for part in (reply if stream else [reply]))
    reply = client.chat.completions.create(
        messages=[{"role": "user", "content": question}], **options
    )
    if stream:
        return "".join(part.choices[0].delta.content or "" for part in reply)
    return reply.choices[0].message.content


def test_chat_and_completions_streaming_and_concurrent(saved, tmp_path):
    model, tokenizer = saved(block_size=4), transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.chat_template = "<user>{{ messages[0]['content'] }}<assistant>"
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()  # a token is then one character
    tokenizer.save_pretrained(tmp_path)
    requests = [
        (f"Tell me what {n} to the power of {n} is, if it is not {n**n}.", n % 2 == 0, n % 4 < 2)
        for n in range(10, 18)
    ]
    expected = [answer(model, tokenizer, *request[:2]) for request in requests]
    with server(tmp_path) as client, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda request: ask(client, tmp_path, *request), requests)) == expected
    hf.indexers_of(model).stage = "dense"
    assert answer(model, tokenizer, *requests[0][:2]) != expected[0]


@pytest.mark.skipif("FULMEN_CONVERTED" not in os.environ, reason="needs a converted model")
def test_a_converted_model_answers_from_far_back():
    folder = os.environ["FULMEN_CONVERTED"]
    model = hf.from_pretrained(folder, dtype="float32")
    tokenizer, indexers = transformers.AutoTokenizer.from_pretrained(folder), hf.indexers_of(model)
    days = [
        f"On day {n} the crew mended nets, and the wind stayed in the west."
        for n in range(16 + indexers.topk // 4)
    ]
    days.insert(15, "The code of the harbour safe is 582941.")
    question = " ".join(days) + " The code of the harbour safe is"
    assert len(tokenizer(" ".join(days[16:]))["input_ids"]) > 3 * indexers.topk
    with server(folder) as client:
        served = ask(client, folder, question, is_chat=False)
    assert served == answer(model, tokenizer, question, is_chat=False) and "582941" in served
