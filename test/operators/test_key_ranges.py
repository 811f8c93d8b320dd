from itertools import accumulate

import pytest
import torch
from fulmen import key_ranges
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter


def keys_of(ranges):
    assert ranges.dtype == torch.int32
    return [list(range(start, end)) for start, end in ranges.tolist()]


def offsets(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


@pytest.mark.usefixtures("backend", "poisoned_memory")
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(-3, 20)), max_size=4),
    st.integers(1, 4),
    st.none() | st.integers(0, 5),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.integers(0, 2),
)
def test_against_a_loop(documents, ratio, window, switches, padding):
    causal, keys_given, offsets_given = switches
    window = window if causal else None
    expected, first_key = [], 0
    for lq, lk, offset in documents:
        lk = lk if keys_given else lq // ratio
        offset = offset if offsets_given else (lk - lq if ratio == 1 else 0)
        for i in range(lq):
            seen = [s for s in range(lk) if not causal or s < (offset + i + 1) // ratio]
            recent = seen if window is None else seen[max(len(seen) - window, 0) :]
            expected.append([first_key + s for s in recent])
        first_key += lk
    lq, lk, offset = ([document[i] for document in documents] for i in range(3))
    ranges = key_ranges(
        sum(lq) + padding,
        causal=causal,
        cu_seqlens_q=offsets(lq),
        cu_seqlens_k=offsets(lk) if keys_given else None,
        window=window,
        compress_ratio=ratio,
        query_offset=torch.tensor(offset, dtype=torch.int64) if offsets_given else None,
    )
    assert keys_of(ranges) == expected + [[]] * padding


def test_one_document():
    assert key_ranges(2, 4).tolist() == [[0, 3], [0, 4]]
    assert keys_of(key_ranges(3, 1)) == [[], [], [0]]
    assert key_ranges(2, 3, causal=False).tolist() == [[0, 3], [0, 3]]
    assert key_ranges(3, window=2).tolist() == [[0, 1], [0, 2], [1, 3]]
    assert key_ranges(8, 2, compress_ratio=4)[:, 1].tolist() == [0, 0, 0, 1, 1, 1, 1, 2]
    assert key_ranges(1, 25, compress_ratio=4, query_offset=98).tolist() == [[0, 24]]
    assert key_ranges(1, 5, query_offset=2**63 - 1).tolist() == [[0, 5]]
    assert key_ranges(1, 2**31 - 1).tolist() == [[0, 2**31 - 1]]
    assert key_ranges(0).shape == (0, 2)


def test_offsets_as_a_list():
    ranges = key_ranges(
        2, cu_seqlens_q=offsets([1, 1]), cu_seqlens_k=offsets([9, 9]), query_offset=[2, 4]
    )
    assert ranges.tolist() == [[0, 3], [9, 14]]


def test_reads_no_value_off_the_cpu():
    ranges = key_ranges(7, cu_seqlens_q=offsets([3, 4]).to("meta"), window=2, query_offset=1)
    assert (ranges.device.type, ranges.shape) == ("meta", (7, 2))
    assert key_ranges(7, cu_seqlens_q=offsets([3, 4]), device="meta").is_meta


def test_new_packings_compile_once():
    counter = CompileCounter()

    def ranges(x, cu_seqlens):
        return key_ranges(len(x), cu_seqlens_q=cu_seqlens, window=3, compress_ratio=2)

    compiled = torch.compile(ranges, backend=counter, fullgraph=True, dynamic=True)
    for lengths in ([4, 5], [3, 8, 6], [2, 2, 9, 7]):
        arguments = torch.empty(sum(lengths)), offsets(lengths)
        assert torch.equal(compiled(*arguments), ranges(*arguments))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((-1,), {}, r"seqlen_q should lie in \[0, 2\^31\), got -1"),
        ((1, 2**31), {}, r"seqlen_k should lie in \[0, 2\^31\), got 2147483648"),
        ((4.0,), {}, "seqlen_q should be an int, got float"),
        ((4,), {"compress_ratio": 0}, r"compress_ratio should lie in \[1,"),
        ((4,), {"window": 2, "causal": False}, "window should come with causal=True"),
        ((8, 3), {"compress_ratio": 4}, "query_offset should be given"),
        ((4,), {"query_offset": [1, 2]}, "query_offset should be one integer or 1"),
        ((4,), {"cu_seqlens_k": offsets([4])}, "cu_seqlens_k should come with cu_seqlens_q"),
        ((4,), {"cu_seqlens_q": offsets([3, -1])}, "cu_seqlens_q should not decrease"),
        ((4,), {"cu_seqlens_q": offsets([5])}, r"cu_seqlens_q should lie in \[0, 4\], got 5"),
        ((4, 3), {"cu_seqlens_q": offsets([4])}, r"derived .* should lie in \[0, 3\], got 4"),
        ((4,), {"cu_seqlens_q": offsets([4]).float()}, "should be int32 or int64, got float32"),
        ((4,), {"cu_seqlens_q": offsets([4]), "cu_seqlens_k": offsets([])}, "cu_seqlens_q's shape"),
    ],
)
def test_bad_calls(arguments, options, message):
    with pytest.raises(
        (ValueError, TypeError, RuntimeError), match=f"fulmen.key_ranges: .*{message}"
    ):
        key_ranges(*arguments, **options)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_offsets_that_are_no_tensor(name):
    options = {"cu_seqlens_q": torch.tensor([0, 4])} | {name: [0, 4]}
    with pytest.raises(TypeError, match=f"key_ranges: {name} should be a tensor, got list"):
        key_ranges(4, **options)


@pytest.mark.usefixtures("backend", "poisoned_memory")
@given(
    st.lists(
        st.lists(st.sampled_from([1, 2, 3, 7, 31, 700]), min_size=1, max_size=4),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([{}, {"window": 2}, {"causal": False}, {"compress_ratio": 2, "window": 2}]),
)
def test_a_batch_of_packed_rows(rows, options):
    length = max(map(sum, rows)) + 1
    positions, documents = torch.full((2, len(rows), length), -1)
    expected = []
    for b, sizes in enumerate(rows):
        positions[b, : sum(sizes)] = torch.cat([torch.arange(n) for n in sizes])
        documents[b, : sum(sizes)] = (torch.arange(len(sizes)) % 2).repeat_interleave(
            torch.tensor(sizes)
        )
        bounds = torch.tensor([0, *sizes]).cumsum(0)
        expected.append(key_ranges(length, cu_seqlens_q=bounds, **options))
    expected, is_real = torch.stack(expected), positions >= 0
    for ids in ({"position_ids": positions}, {"document_ids": documents}):
        ranges = key_ranges(**ids, **options)
        assert ranges.dtype == torch.int32 and torch.equal(ranges[is_real], expected[is_real])
        assert not ranges[~is_real].diff().any()


def test_ids_compile_and_are_checked():
    ids = torch.tensor([[5, 6, 6, 2, 0, 0]])
    compiled = torch.compile(key_ranges, fullgraph=True, backend="aot_eager")
    assert compiled(6, position_ids=ids)[0, :, 0].tolist() == [0, 0, 0, 3, 4, 5]
    for message, options in {
        "should come without": {"position_ids": ids, "document_ids": ids},
        "should be integers of shape .B, 5.": {"seqlen_q": 5, "document_ids": ids},
        "got torch.float32": {"position_ids": ids.float()},
        "should be a tensor, got list": {"position_ids": [0, 1]},
        "seqlen_q, position_ids or document_ids should be given": {},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            key_ranges(**options)
