"""The data of `fulmen convert`: its formats, its conversations, and what is drawn from it."""

import csv
import gzip
import itertools
import json
import tracemalloc
import zipfile

import datasets
import numpy as np
import pytest
import transformers
import trl
from conversions import TEXTS, command, decoded, weights_in, write_lines  # noqa: F401
from fulmen import _cli
from fulmen.hf._conversion import summary
from fulmen.hf._conversion.data import corpus as corpus_module
from fulmen.hf._conversion.data.conversations import rendered
from fulmen.hf._conversion.data.corpus import Corpus
from fulmen.hf._conversion.data.documents import pieces_of
from fulmen.hf._conversion.data.sequences import Packed, Sequences
from fulmen.hf._conversion.data.sources import HELD_OUT_SPLITS, Source, open_source
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits

# ruff: noqa: F811

ROWS = [{"text": text} for text in TEXTS]
TURN = "{% for m in messages %}<{{ m.role }}>BODY{% endfor %}"
ENDS = "{{ tools|tojson if tools }}TURNS{{ '<assistant>' if add_generation_prompt }}"
PLAIN = ENDS.replace("TURNS", TURN.replace("BODY", "{{ m.content }};"))


def characters(text, **_):
    return {"input_ids": [*map(ord, text)]}


characters.bos_token = None


def corpus_of(data, training=10**6, held_out=64, seed=0, length=16):
    source = data if isinstance(data, Source) else open_source(data, seed)
    sizes = {"length": length, "seed": seed, "training": training, "held_out": held_out}
    return Corpus(source, None, characters, **sizes)


def source_of(texts):
    return Source(("", {"text": text}) for text in texts)


def read(data, *splits):
    rows = open_source(data, 0, *splits).rows
    return [piece for _, row in rows for piece in pieces_of(row, None, 1 << 22)]


def text_of(packed):
    spans = zip(packed.starts, packed.ends, strict=True)
    return "".join(chr(x) for start, end in spans for x in packed.tokens[start:end])


def write_csv(path, header, rows, encoding="utf-8", **options):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows([header, *rows])
    return path


def test_every_format_gives_the_same_documents(tmp_path):
    texts = [*TEXTS, "12", "a\0b", "two\nlines", "x" * 2**20]
    rows, table = [[0, text] for text in texts], datasets.Dataset.from_dict({"text": texts})
    write_csv(tmp_path / "a[1].CSV", ["id", "Text"], [*rows, [], [" "], [1, ""]], "utf-8-sig")
    write_csv(tmp_path / "b.tsv", ["id", "text"], rows, delimiter="\t")
    lines = [json.dumps({"text": text}) for text in [None, *texts, "", " "]]
    (tmp_path / "c.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    (tmp_path / "d.jsonl").write_text(json.dumps([{"text": text} for text in texts], indent=1))
    (tmp_path / "e.json.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    unused = [{"extra": None}, {"extra": 1}, {"extra": {"a": []}, "late": True}]
    write_lines(tmp_path / "f.ndjson", [{"text": x} | unused[i // 15] for i, x in enumerate(texts)])
    (tmp_path / "j.json").write_text(json.dumps({"data": [{"text": x} for x in texts]}, indent=1))
    for orient in ("columns", "split", "table", "records"):
        table.to_pandas().to_json(tmp_path / f"{orient}.json", orient=orient)
    table.to_parquet(tmp_path / "g[2].parquet")
    table.save_to_disk(tmp_path / "saved")
    for data in (
        *tmp_path.iterdir(),
        table,
        datasets.DatasetDict(train=table),
        f"{tmp_path}/*.tsv",
    ):
        assert read(data) == texts, data
    assert csv.field_size_limit() < 2**20  # which is the process's own
    assert read(next(tmp_path.glob("saved/*.arrow"))) == texts
    (tmp_path / "h.txt").write_text("\n\n".join(TEXTS), "utf-8-sig")
    (tmp_path / "i.txt.gz").write_bytes(gzip.compress("\r\n\r\n".join(TEXTS).encode()))
    assert read(f"{tmp_path}/*.txt*") == ["\n\n".join(TEXTS)] * 2


def test_a_folder_names_what_it_leaves_out(tmp_path):
    root = tmp_path / "set[1]"
    write_lines(root / "train.jsonl", [*ROWS[:5], {"text": ""}])
    write_lines(root / "test.jsonl", ROWS[5:])
    write_lines(tmp_path / "elsewhere/train.jsonl", ROWS)
    (root / "link").symlink_to(tmp_path / "elsewhere")
    for name in ("train.rst", "train.txt", "README.md"):
        (root / name).write_text("about it")
    assert read(root) == TEXTS[:5] and read(root, HELD_OUT_SPLITS) == TEXTS[5:]
    assert [text for _, text in summary.of_data(corpus_of(root))] == [
        "5 documents in 1 file",
        "README.md, test.jsonl: not in the train split",
        "link: a linked folder",
        "train.rst: an unknown format",
        "train.txt: text beside tables",
        "1 row: empty",
    ]


def test_a_folder_of_texts_is_read_whole_unless_all_are_in_splits(tmp_path):
    names = [
        "chapter-1.md",
        "training-guide.md",
        "a/README.md",
        "README.md",
        "train.txt",
        "test.txt",
    ]
    for folder, own in {"book": names, "splits": names[3:], "plain": names[2:4]}.items():
        for name in own:
            (tmp_path / folder / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / folder / name).write_text(name)
    assert sorted(read(tmp_path / "book")) == sorted(names)
    assert read(tmp_path / "splits") == ["train.txt"] and len(read(tmp_path / "plain")) == 2


def test_an_archive_of_two_files_is_refused(tmp_path):
    for count in (1, 2):
        with zipfile.ZipFile(tmp_path / f"{count}.txt.zip", "w") as archive:
            for number in range(count):
                archive.writestr(f"{number}.txt", "text")
    assert read(tmp_path / "1.txt.zip") == ["text"]
    with pytest.raises(ValueError, match="it holds 2 files"):
        read(tmp_path / "2.txt.zip")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b'id\ttext\n1\ta\n2\t"b\n3\tc\n4\t"d" e\n', "a.tsv: cannot read line 3"),
        ("a.tsv", b'id\ttext\n1\t"a\n2\tb"\n3\tc\n', "a.tsv: cannot read line 2"),
        ("a.csv", b"id;text\n1;a\n", "a.csv, line 2: .*needs commas"),
        ("a.csv", b"text\na\nb, c\n", "a.csv: cannot read line 3 .*needs commas"),
        ("a.txt", "some text".encode("utf-16-le"), "a.txt: it is full of NUL"),
        ("a.txt", b"caf\xe9", "a.txt: it is not UTF-8 text"),
        ("a.csv", "text\na".encode("utf-16"), "a.csv: it is not UTF-8 text"),
        ("a.csv", b"My data\nid,text\n1,a\n", "a.csv: cannot read line 2 .*no title above it"),
        ("a.csv", b"My data,\nid,text\n1,a\n", "a.csv, line 2: .*no title above it"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n{"text": "b"}', "a.jsonl: line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "a.jsonl, line 2: it has no column 'text'"),
        ("a.jsonl", b'# rows\n{"text": "a"}', "a.jsonl: line 1 is not JSON"),
        ("a.jsonl", b'{"text": 3}', "a.jsonl, line 1: expected text or a conversation, got int"),
        ("a.jsonl", b'{"messages": [{"role": "me", "content": ""}]}', "line 1: .*got 'me'"),
        (
            "a.jsonl",
            b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}',
            "line 1: a turn has a part that is not text",
        ),
        ("a.rst", b"text", "expected files that end in"),
    ],
)
def test_bad_data_is_named_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        corpus_of(tmp_path / name)


def forms_of(question, answer):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    shared = [{"from": "Human", "value": question}, {"from": "gpt", "value": answer}]
    parts = [x | {"content": [{"type": "text", "text": x["content"]}], "name": None} for x in turns]
    return {
        "messages": {"messages": turns},
        "sharegpt": {"conversations": shared, "id": 1},
        "completion": {"prompt": turns[:1], "completion": turns[1:]},
        "strings": {"prompt": question, "completion": answer},
        "parts": {"messages": parts, "text": None, "tools": []},
        "json in both": {"prompt": json.dumps(turns[:1]), "completion": json.dumps(turns[1:])},
        "alpaca": {"instruction": question, "input": "", "output": answer},
        "function": {"conversations": [shared[0], shared[1] | {"from": "function_call"}]},
        "thinking": {"messages": [turns[0], turns[1] | {"content": [{"thinking": answer}]}]},
        "json": {"messages": json.dumps(turns), "prompt": question},
    }


def test_the_same_conversations_give_the_same_weights(command, tmp_path, capsys):
    command()
    (tmp_path / "llama/chat_template.jinja").write_text(PLAIN)
    chats = [forms_of(text[:20], text[20:]) for text in TEXTS]
    for form in ("messages", "sharegpt", "completion"):
        data = write_lines(tmp_path / f"{form}.jsonl", [*ROWS[:3], *(x[form] for x in chats)])
        _cli.main(command("--warmup-steps=2", "--tune-steps=2", data=data, out=form))
        assert "43 documents" in capsys.readouterr().out
        assert_same_bits(weights_in(tmp_path / form), weights_in(tmp_path / "messages"))
    first, *others = ([*pieces_of(row, None, 100)] for row in chats[0].values())
    assert others == [first] * 9


def test_a_conversation_is_the_text_that_trl_renders(command):
    tokenizer = transformers.AutoTokenizer.from_pretrained(command()[1], eos_token="!")
    with pytest.raises(ValueError, match="no chat template"):
        rendered(*pieces_of({"messages": [{"role": "user", "content": "a"}]}, None, 99), tokenizer)
    assert rendered(*pieces_of({"prompt": "a", "completion": "b"}, None, 99), tokenizer) == "ab!"

    calls = "{% for m in messages %}{{ m.tool_calls|tojson if m.tool_calls }}{% endfor %}{{ mood }}"
    tokenizer.chat_template = {"default": "", "tool_use": PLAIN + calls}
    rows = []
    for name in ("x", "y"):  # a table gives each the other's argument, as a null
        call = {"function": {"name": "f", "arguments": {name: 1}}}
        turns = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        tools = [{"name": "f", "parameters": {name: "int"}}]
        rows.append({"messages": turns, "tools": tools, "chat_template_kwargs": {"mood": "calm"}})
    expected = [trl.apply_chat_template(row, tokenizer, row["tools"])["text"] for row in rows]
    assert [
        rendered(chat, tokenizer) for chat in read(datasets.Dataset.from_list(rows))
    ] == expected
    assert expected[0].endswith("calm") and '"x": 1' in expected[0]


def test_one_first_token_and_half_of_a_surrogate_pair(command):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        command()[1], bos_token="!", add_bos_token=True
    )
    for text in ("!ab\ud83dc", "ab\ud83dc"):
        sizes = {"length": 2, "seed": 0, "training": 0, "held_out": 99}
        ids = Corpus(source_of([text]), None, tokenizer, **sizes).hold_out(99, from_training=False)
        assert decoded(tokenizer, ids.tolist()) == "!ab?c"


def test_each_epoch_covers_the_text_and_cuts_it_elsewhere():
    data = Sequences(Packed(np.arange(100, dtype=np.int32), [(0, 40), (60, 100)], 16), 10, 0)
    first, second = (
        np.concatenate([data[i]["input_ids"] for i in at]) for at in np.split(np.arange(10), 2)
    )
    assert sorted(first) == [*range(40), *range(60, 100)] != sorted(second)


def test_a_short_run_draws_from_all_of_the_data_by_its_seed(tmp_path):
    rows = [f"{kind * 50}{i}" for kind in "ab" for i in range(300)]
    (tmp_path / "one.txt").write_text("".join(f"{kind * 99}\n" * 5000 for kind in "ab"))
    for data, count in [(lambda: source_of(rows), 3000), (lambda: tmp_path / "one.txt", 300_000)]:
        first, second = (
            text_of(corpus_of(data(), count, seed=seed).for_training(count, 0)[0])
            for seed in (0, 1)
        )
        assert first != second and 0.25 < first.count("a") / len(first) < 0.75


def test_the_warm_up_s_text_does_not_depend_on_the_tuning():
    texts = [f"{i} " * 20 for i in range(1000)]
    short, long = (corpus_of(source_of(texts), 300 + n).for_training(300, n) for n in (0, 9000))
    assert text_of(short[0]) == text_of(long[0]) and long[1].size >= 9000
    assert not {*text_of(long[0]).split()} & {*text_of(long[1]).split()}


@given(st.lists(st.integers(20, 300), min_size=4, max_size=30), st.integers(1, 5))
def test_the_held_out_part_shares_no_document_nor_a_copy(lengths, copies):
    texts = [chr(65 + n) * length for n, length in enumerate(lengths)] * copies
    corpora = [corpus_of(source_of(each), seed=i) for i, each in enumerate([texts, texts[::-1]])]
    held_out, again = (corpus.hold_out(48).tolist() for corpus in corpora)
    trained = text_of(corpora[0].for_training(10**6, 0)[0])
    assert 16 <= len(held_out) <= 48 and not {*map(chr, held_out)} & {*trained}
    assert held_out == again and corpora[0].checksum == corpora[1].checksum


@pytest.mark.parametrize("copies", [1, 3])
def test_a_single_document_gives_its_end(copies):
    text = "".join(map(chr, range(256, 50_256)))
    corpus = corpus_of(source_of([text] * copies), held_out=20_000)
    assert "".join(map(chr, corpus.hold_out(20_000))) == text[-20_000:]
    assert {*text_of(corpus.for_training(10**6, 0)[0])} == {*text[:-20_000]}


def test_ten_times_the_data_takes_no_more_memory():
    peaks = []
    for count in (1000, 10_000):
        tracemalloc.start()
        corpus_of(source_of(f"{i:>100}" for i in range(count)), 2000).for_training(2000, 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_stream_is_shuffled_and_read_only_as_far_as_needed(monkeypatch):
    def endless():
        yield from ({"text": f"{i} " * 10} for i in itertools.count())

    monkeypatch.setattr(corpus_module, "STREAM_HEAD", 5000)
    stream = datasets.IterableDatasetDict(train=datasets.IterableDataset.from_generator(endless))
    monkeypatch.setattr(datasets, "load_dataset", lambda name, streaming: stream)
    short, long = (corpus_of("someone/corpus", count) for count in (100, 5000))
    assert short.checksum == long.checksum and short.documents < long.documents < 2000
    assert max(map(int, text_of(short.for_training(100, 0)[0]).split())) > 1000
