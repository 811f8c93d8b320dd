"""What a CUDA graph needs of a step, shown without a GPU: the operators of one step, run again on
the buffers of the later ones, give those steps' tokens."""

import dataclasses

import pytest
import torch
from fulmen.vllm._backend import BatchBuilder
from test_engine import PROMPTS, engine, served, sparse_tokens
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it keeps each operator's numbers, and the addresses of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}, (
            op
        )
        if op.namespace == "vllm":  # its body is Python, which a graph does not run again
            with self:
                return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests then replay real graphs")
@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", {}, {"block_size": 4}),
        ("llama", {}, {"topk": 4, "tail": 3}),
        ("mistral", {"sliding_window": 11}, {"topk": 6, "rope_dim": 4, "hadamard": True}),
    ],
)
def test_one_captured_step_serves_the_later_ones(
    saved, tmp_path, monkeypatch, family, sizes, settings
):
    expected, build, graph, replays = (
        sparse_tokens(saved(family, sizes, **settings)),
        BatchBuilder.build,
        Graph(),
        [],
    )

    def as_for_a_capture(self, common_prefix_len, common_attn_metadata, **options):
        batch = dataclasses.replace(common_attn_metadata, max_seq_len=64)
        return build(self, common_prefix_len, batch, **options)

    def capture_or_replay(model):
        forward = model.forward

        def step(**inputs):
            if len(inputs["positions"]) > 1:
                return forward(**inputs)
            if not graph.calls:
                with graph:
                    graph.output = forward(**inputs)
                return graph.output
            replays.append(inputs["positions"].item())
            return graph.replay()

        model.forward = step

    monkeypatch.setattr(BatchBuilder, "build", as_for_a_capture)
    with engine(tmp_path, max_model_len=64) as llm:
        llm.apply_model(capture_or_replay)
        assert served(llm, PROMPTS[1:2]) == expected[1:2]
    assert replays == list(range(4, 22))
