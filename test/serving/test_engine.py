"""The real engine gives fulmen.hf's greedy tokens."""

from contextlib import contextmanager

import pytest
import torch
import vllm
from fulmen import hf
from fulmen.vllm._backend import BatchBuilder
from tiny_models import random_tokens
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload

NEW, ON_GPU = 20, torch.cuda.is_available()
SHARED = random_tokens(1, 40)[0].tolist()
PROMPTS = [
    SHARED[:n] + random_tokens(1, m)[0].tolist()
    for n, m in [(40, 31), (0, 3), (40, 9), (35, 50), (0, 60), (40, 1)]
]


@contextmanager
def engine(folder, **options):
    options = {"dtype": "float32", "block_size": 16} | options
    # On a GPU vLLM sizes its cache by a profile, as it does for users.
    memory = {"gpu_memory_utilization": 0.2} if ON_GPU else {"kv_cache_memory_bytes": 2**26}
    llm = vllm.LLM(str(folder), **memory, **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def served(llm, prompts=PROMPTS):
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def generated(model):
    return [
        model.generate(torch.tensor([ids]), max_new_tokens=NEW)[0, -NEW:].tolist()
        for ids in PROMPTS
    ]


def sparse_tokens(model):
    sparse, hf.indexers_of(model).stage = generated(model), "dense"
    assert all(a != b for a, b in zip(sparse, generated(model), strict=True))
    return sparse


@pytest.mark.parametrize(
    ("family", "sizes", "settings"),
    [
        ("llama", {}, {"block_size": 4}),
        ("qwen2", {"num_hidden_layers": 3}, {"share_every": 2}),
        (
            "qwen3",
            {"tie_word_embeddings": True},
            {"block_size": 3, "hadamard": True},
        ),
        ("mistral", {"sliding_window": 37}, {"block_size": 2, "rope_dim": 4}),
        ("mistral", {"sliding_window": 37}, {"block_size": 2}),
        ("mistral", {"sliding_window": 37}, {"tail": 5}),
        ("llama", {"num_hidden_layers": 3}, {"tail": 12, "block_size": 2, "share_every": 2}),
    ],
)
def test_chunks_prefix_hits_preemption_and_mixed_batches(
    saved, tmp_path, monkeypatch, family, sizes, settings
):
    expected, batches, build = (
        sparse_tokens(saved(family, sizes, **settings)),
        [],
        BatchBuilder.build,
    )

    def noting(self, common_prefix_len, common_attn_metadata, **options):
        batches.append(common_attn_metadata.query_start_loc_cpu.diff().tolist())
        return build(self, common_prefix_len, common_attn_metadata, **options)

    monkeypatch.setattr(BatchBuilder, "build", noting)
    tight = {"max_model_len": 112, "num_gpu_blocks_override": 11, "max_num_batched_tokens": 24}
    with engine(tmp_path, **tight, max_num_seqs=6, disable_log_stats=False) as llm:
        assert served(llm) == expected
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert counts["vllm:num_preemptions"] > 0 and counts["vllm:prefix_cache_hits"] > 0
    assert any(1 in sizes and max(sizes) > 1 for sizes in batches) and max(map(sum, batches)) == 24


def test_heads_that_reach_the_fused_kernels(saved, tmp_path):
    """16 bits round differently in each engine, so a token may be nearly the best one."""
    model, prompt = saved("llama", {"head_dim": 128}, block_size=4, tail=8), PROMPTS[3]
    with engine(tmp_path, dtype="float16") as llm:
        (tokens,) = served(llm, [prompt])
    shortfall = {}
    for stage in ("sparse", "dense"):
        hf.indexers_of(model).stage = stage
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW:]
        shortfall[stage] = (logits.amax(1) - logits[range(NEW), tokens]).sum()
    assert shortfall["sparse"] < shortfall["dense"] / 10


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_ranks(saved, tmp_path, kind):
    expected = sparse_tokens(saved(block_size=4))
    with engine(tmp_path, **{f"{kind}_parallel_size": 2}) as llm:
        assert served(llm) == expected


def test_weights_may_be_updated_one_at_a_time(saved, tmp_path):
    model = saved(block_size=4)
    weight, name = torch.randn(16 * 16, 32), "model.layers.0.self_attn.indexer.wq_b.weight"

    def update(served_model):
        with pytest.raises(ValueError, match="files lack .*indexer"):
            served_model.load_weights([])
        start_reload(served_model)
        for named_weight in model.state_dict().items():
            served_model.load_weights([named_weight])
        finish_reload(served_model, llm.model_config, weight.device)

    before = generated(model)
    model.load_state_dict({name: weight}, strict=False)
    with engine(tmp_path) as llm:
        llm.apply_model(update)
        assert served(llm) == generated(model) != before


def test_vllms_transformers_back_end_is_refused(saved, tmp_path):
    saved()
    with pytest.raises(ValueError, match="--model-impl transformers, .* is not supported"):
        vllm.LLM(str(tmp_path), model_impl="transformers")
    cleanup_dist_env_and_memory()


def test_a_step_reads_its_own_pages_and_copies_no_pool(saved, tmp_path):
    """Eagerly: a CUDA graph runs no Python, and has a table as wide as the model's limit."""

    class Largest(TorchDispatchMode):
        written = table = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "vllm":  # its body holds the step
                with self:
                    return op._op_dk(
                        getattr(torch._C.DispatchKey, args[0].device.type.upper()),
                        *args,
                        **kwargs or {},
                    )
            result = op(*args, **kwargs or {})
            if not op.is_view and not op._schema.is_mutable:
                tensors = [t for t in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(t)]
                self.written = max([self.written, *(t.numel() for t in tensors)])
            if "page_table" in (kwargs or {}):
                self.table = max(self.table, kwargs["page_table"].numel())
            return result

    saved(block_size=4)
    with engine(tmp_path, dtype="bfloat16", enforce_eager=True) as llm, Largest() as largest:
        served(llm, PROMPTS[1:2])
    assert 0 < largest.written < 2000 and largest.table == 2
