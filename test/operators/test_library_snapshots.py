"""Loading the library, and the public schemas, which later releases must keep."""

import inspect
import re
import runpy

import fulmen.hf
import pytest
import torch
from expecttest import assert_expected_inline
from fulmen._library import load
from operator_table import SAMPLES


def test_a_missing_library_says_how_to_build(tmp_path):
    with pytest.raises(ImportError, match="not built. Run `make build`"):
        load(tmp_path)


def test_another_torch_says_how_to_rebuild(tmp_path):
    (tmp_path / "_C.so").touch()
    (tmp_path / "_built_with.txt").write_text("2.0.0")
    with pytest.raises(ImportError, match="built against torch 2.0.0, but .* --no-build-isolation"):
        load(tmp_path)


def test_schemas():
    names = sorted({sample.name for sample in SAMPLES})
    schemas = "\n".join(str(getattr(torch.ops.fulmen, name).default._schema) for name in names)
    assert_expected_inline(
        schemas,
        """\
fulmen::addmm(Tensor input, Tensor a, Tensor b, *, Scalar beta=1, Scalar alpha=1, ScalarType? out_dtype=None) -> Tensor
fulmen::attention(Tensor q, Tensor k, Tensor v, *, float scale, Tensor? key_range=None, bool? causal=None, Tensor? sink=None, int? value_dim=None, Tensor? seqused_k=None) -> (Tensor, Tensor)
fulmen::dense_lightning_indexer_kl_loss_grad(Tensor q, Tensor k, Tensor w, Tensor attn_softmax_l1_norm, Tensor softmax_lse, *, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, Tensor? seqused_q=None, Tensor? seqused_k=None, Tensor? cmp_residual_k=None, Tensor? metadata=None, str layout_q="BSND", str layout_k="BSND", int mask_mode=0, int cmp_ratio=1) -> (Tensor, Tensor, Tensor, Tensor)
fulmen::fake_quantize(Tensor x, str format) -> Tensor
fulmen::feeds_repeat(Tensor feeds, Tensor feeds_repeat_times, SymInt output_feeds_size) -> Tensor
fulmen::indexer_kl_loss(Tensor q, Tensor k, Tensor w, Tensor attn_q, Tensor attn_k, *, float attn_scale, Tensor? attn_lse=None, Tensor? indices=None, Tensor? key_range=None, bool? causal=None, str reduction="mean", str? head_group=None, bool relu=True, SymInt? max_keys=None, int pool_size=1, str pool="sum", int block_size=1, Tensor? block_start=None, Tensor? row_weight=None) -> Tensor
fulmen::indexer_kl_loss_from_target(Tensor q, Tensor k, Tensor w, Tensor target, *, Tensor? indices=None, Tensor? key_range=None, bool? causal=None, str reduction="mean", bool relu=True, int block_size=1, Tensor? block_start=None, Tensor? row_weight=None) -> Tensor
fulmen::indexer_lse(Tensor q, Tensor k, Tensor w, *, Tensor? indices=None, Tensor? key_range=None, bool? causal=None, bool relu=True, int block_size=1, Tensor? block_start=None) -> Tensor
fulmen::indexer_scores(Tensor q, Tensor k, Tensor w, *, Tensor? indices=None, Tensor? key_range=None, bool? causal=None, bool relu=True, int block_size=1, Tensor? block_start=None) -> Tensor
fulmen::indexer_topk(Tensor q, Tensor k, Tensor w, SymInt topk, *, Tensor? key_range=None, bool? causal=None, bool relu=True, SymInt? max_keys=None, int block_size=1, int keep_first=0, int keep_last=0, Tensor? block_start=None, Tensor? page_table=None, Tensor? seqused_k=None, Tensor? cu_seqlens_q=None) -> Tensor
fulmen::indexer_topk_with_scores(Tensor q, Tensor k, Tensor w, SymInt topk, *, Tensor? key_range=None, bool? causal=None, bool relu=True, SymInt? max_keys=None, int block_size=1, int keep_first=0, int keep_last=0, Tensor? block_start=None) -> (Tensor, Tensor)
fulmen::matmul(Tensor a, Tensor b, *, ScalarType? out_dtype=None) -> Tensor
fulmen::matmul_all_reduce(Tensor x1, Tensor x2, *, Tensor? bias=None, Tensor? residual=None, str? group=None, ScalarType? reduce_dtype=None) -> Tensor
fulmen::merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) -> (Tensor, Tensor)
fulmen::sparse_attention(Tensor q, Tensor k, Tensor v, Tensor indices, *, float scale, Tensor? sink=None, int? value_dim=None, Tensor? key_range=None, bool? causal=None, int block_size=1, Tensor? block_start=None, Tensor? page_table=None, Tensor? seqused_k=None, Tensor? cu_seqlens_q=None) -> (Tensor, Tensor)""",
    )


def test_signatures():
    def describe(name, value):
        signature = inspect.signature(value)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return f"{name}{inspect.Signature(bare)}"

    lines = []
    for module in (fulmen, fulmen.nn, fulmen.distributed, fulmen.hf):
        for name in module.__all__:
            if not callable(value := getattr(module, name)):
                continue
            lines.append(describe(f"{module.__name__}.{name}", value))
            methods = vars(value).items() if inspect.isclass(value) else ()
            lines += [
                describe(f"  .{n}", m) for n, m in methods if n[0] != "_" and inspect.isfunction(m)
            ]
    assert_expected_inline(
        "\n".join(lines),
        """\
fulmen.addmm(input, a, b, *, beta=1, alpha=1, out_dtype=None)
fulmen.attention(q, k, v, *, scale, key_range=None, causal=None, sink=None, value_dim=None, seqused_k=None)
fulmen.block_keys(blocks, block_size, seqlen_k, *, key_range=None, causal=None, block_start=None)
fulmen.dense_lightning_indexer_kl_loss_grad(q, k, w, attn_softmax_l1_norm, softmax_lse, *, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None, cmp_residual_k=None, metadata=None, layout_q='BSND', layout_k='BSND', mask_mode=0, cmp_ratio=1)
fulmen.dense_lightning_indexer_kl_loss_grad_metadata(num_heads_q, num_heads_k, head_dim, **options)
fulmen.fake_quantize(x, format)
fulmen.feeds_repeat(feeds, feeds_repeat_times, output_feeds_size)
fulmen.indexer_kl_loss(q, k, w, attn_q, attn_k, *, attn_scale, attn_lse=None, indices=None, key_range=None, causal=None, reduction='mean', head_group=None, relu=True, max_keys=None, pool_size=1, pool='sum', block_size=1, block_start=None, row_weight=None)
fulmen.indexer_kl_loss_from_target(q, k, w, target, *, indices=None, key_range=None, causal=None, reduction='mean', relu=True, block_size=1, block_start=None, row_weight=None)
fulmen.indexer_lse(q, k, w, *, indices=None, key_range=None, causal=None, relu=True, block_size=1, block_start=None)
fulmen.indexer_scores(q, k, w, *, indices=None, key_range=None, causal=None, relu=True, block_size=1, block_start=None)
fulmen.indexer_topk(q, k, w, topk, *, key_range=None, causal=None, relu=True, max_keys=None, block_size=1, keep_first=0, keep_last=0, block_start=None, page_table=None, seqused_k=None, cu_seqlens_q=None)
fulmen.indexer_topk_with_scores(q, k, w, topk, *, key_range=None, causal=None, relu=True, max_keys=None, block_size=1, keep_first=0, keep_last=0, block_start=None)
fulmen.key_ranges(seqlen_q=None, seqlen_k=None, *, causal=True, cu_seqlens_q=None, cu_seqlens_k=None, window=None, compress_ratio=1, query_offset=None, device=None, position_ids=None, document_ids=None)
fulmen.matmul(a, b, *, out_dtype=None)
fulmen.matmul_all_reduce(x1, x2, *, bias=None, residual=None, group=None, reduce_dtype=None)
fulmen.merge_attention(out_a, lse_a, out_b, lse_b)
fulmen.ops_to_save(*operators)
fulmen.sparse_attention(q, k, v, indices, *, scale, sink=None, value_dim=None, key_range=None, causal=None, block_size=1, block_start=None, page_table=None, seqused_k=None, cu_seqlens_q=None)
fulmen.nn.LightningIndexer(hidden_size, num_heads, head_dim, *, q_input_size=None, rope_dim=None, rope_base=10000.0, rope_interleaved=False, quantize=None, hadamard=False, normalize_input=False, weights_bias=False, device=None, dtype=None)
  .reset_parameters(self)
  .forward(self, x, q_input=None, *, positions=None, rope=None, keys_only=False)
  .extra_repr(self)
fulmen.nn.Linear(in_features, out_features, bias=True, device=None, dtype=None)
  .forward(self, input)
fulmen.nn.RowParallelLinear(in_features, out_features, bias=True, *, group=None, reduce_dtype=None, device=None, dtype=None)
  .reset_parameters(self)
  .forward(self, input)
  .extra_repr(self)
fulmen.nn.SparseAttention(indexer, topk, *, stage='warmup', head_group=None, keep_first=0, keep_last=0, block_size=1, tail=0)
  .forward(self, x, q, k, v, *, scale, sink=None, key_range=None, indices=None, q_input=None, positions=None, rope=None, with_recall=False, context=None, max_keys=None, value_dim=None, cache=None, with_loss=True, reduction='mean')
  .get_extra_state(self)
  .set_extra_state(self, state)
  .extra_repr(self)
fulmen.nn.SparseAttentionOutput(out, lse, selection=None, raw_loss=None, loss_rows=None, recall=None, recall_rows=None, loss_parameters=None)
fulmen.nn.SparseCache(capacity=0)
  .extended(self, layer, k, v, has_indexer)
  .append_index_keys(self, k)
fulmen.nn.collect_losses(model)
fulmen.nn.set_stage(model, stage)
fulmen.distributed.ContextParallel(seqlen_q, seqlen_k=None, *, layout='contiguous', group=None, query_sizes=None, key_sizes=None)
  .shard(self, x, dim=1)
  .shard_keys(self, x, dim=1)
  .positions(self, device=None)
  .key_ranges(self, **options)
  .gather(self, keys)
  .totals(self, total, count)
  .mean(self, total, count)
  .indexer_topk(self, q, k, w, topk, *, key_range=None)
  .indexer_kl_loss(self, q, k, w, attn_q, attn_k, *, attn_scale, attn_lse=None, indices=None, key_range=None, reduction='mean', head_group=None)
fulmen.distributed.indexer_kl_loss_by_rows(q, k, w, attn_q, attn_k, *, head_group, attn_lse=None, key_range=None, reduction='mean', causal=None, row_weight=None, attn_k_is_replicated=False, **options)
fulmen.hf.IndexerConfig(*, topk, keep_first=None, keep_last=None, block_size=None, tail=0, num_heads, head_dim, rope_dim=0, rope_base=10000.0, normalize_input=True, share_every=1, distill_shared=None, quantize=None, hadamard=False, loss_weight=1.0, loss_skips_last=None, position_jump=32768, repeats=8)
  .resolved(self)
fulmen.hf.Indexers(family, layers, config, stage)
  .configure(self, config, stage)
  .is_trained(self)
  .intercept(self, function)
  .record(self)
  .replay(self, selections)
  .save(self, folder)
  .saved_form(self)
  .weights_in_effect(self)
  .take_out_of_peft(self)
fulmen.hf.LayerInputs(layer, q, k, w, attn_q, attn_k, attn_scale, key_range)
fulmen.hf.Muon(params, lr)
  .step(self, closure=None)
fulmen.hf.Selections()
fulmen.hf.attach(model, config=None, *, stage=None, **changes)
fulmen.hf.convert(model, data, out, *, eval_data=None, column=None, tokens=None, context=None, warmup_steps=400, tune_steps=None, lora=None, indexer_lr=None, eval_sequences=8, dtype='auto', revision=None, trust_remote_code=False, fsdp=False, dry_run=False, training_arguments=None, **indexer_settings)
fulmen.hf.cpu_compile_config()
fulmen.hf.detach(model)
fulmen.hf.evaluate(model, batches, *, parts=('recall', 'perplexity', 'retrieval', 'speed', 'lengths'), lengths=None, tokenizer=None)
fulmen.hf.from_pretrained(folder, *, topk=None, **options)
fulmen.hf.indexers_of(model)
fulmen.hf.load(model, folder)
fulmen.hf.prepare(trainer, *, indexer_lr=None, train_indexers=True)
fulmen.hf.remote_code()""",
    )


def test_the_self_check(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["fulmen"])
    runpy.run_module("fulmen", run_name="__main__")
    assert re.search(r"instruction set +\w+\n(.|\n)*self-check, cpu +ok", capsys.readouterr().out)
    monkeypatch.setattr(fulmen, "matmul", lambda a, b: a @ b + 1)
    with pytest.raises(SystemExit, match="self-check failed on cpu: matmul"):
        runpy.run_module("fulmen", run_name="__main__")
