"""vLLM's runner for CPUs without Triton, with Python in place of its compiled operators."""

from unittest import mock

import torch
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


def requests(states, offsets):
    """Each request's place in the runner's tables, and its tokens in the batch."""
    bounds = [0] * (len(states) + 1) if offsets is None else offsets.tolist()
    return [(state, bounds[i], bounds[i + 1]) for i, state in enumerate(states.tolist())]


def init_cpu_memory_env(nodes):
    pass


def prepare_prefill_inputs_cpu(ids, upcoming, states, offsets, tokens, prompt_sizes, computed):
    for state, start, end in requests(states, offsets):
        if (done := int(computed[state])) < prompt_sizes[state]:
            ids[start:end] = tokens[state, done : done + end - start]
            if done + end - start < prompt_sizes[state]:
                upcoming[..., state] = tokens[state, done + end - start]


def prepare_pos_seq_lens_cpu(states, offsets, computed, positions, lengths):
    lengths.zero_()
    for i, (state, start, end) in enumerate(requests(states, offsets)):
        lengths[i] = computed[state] + end - start
        positions[start:end] = computed[state] + torch.arange(end - start)


def combine_sampled_and_draft_tokens_cpu(ids, states, last, offsets, lengths, prompt_sizes, *_):
    for i, (state, _, end) in enumerate(requests(states, offsets)):
        if lengths[i] > prompt_sizes[state]:
            ids[end - 1] = last[state, 0]
    return offsets[1 : len(states) + 1].long() - 1


def post_update_cpu(
    states, computed, last, counts, sampled, sizes, rejected, offsets, tokens, totals
):
    for i, (state, start, end) in enumerate(requests(states, offsets)):
        if state < 0:  # a pipeline's request that has ended
            continue
        computed[state] += end - start - rejected[i]
        for token in sampled[i, : sizes[i]].tolist():
            tokens[state, totals[state]] = last[state] = token
            totals[state] += 1
            if counts is not None:
                counts[state, token] += 1


def gather_block_table_cpu(table, out, states, sizes, rows):
    for i, state in enumerate(states.tolist()):
        out[i, : sizes[state]] = table[state, : sizes[state]]


def compute_slot_mapping_cpu(table, slots, states, offsets, positions, page_size, is_on, padding):
    slots.fill_(padding)
    for state, start, end in requests(states, offsets) if is_on else ():
        own = positions[start:end]
        slots[start:end] = table[state, own // page_size] * page_size + own % page_size


def gumbel_sample_cpu(logits, states, temperatures, seeds, positions, scales, *_):
    heat = temperatures[states.long(), None]
    noise = -torch.empty(logits.shape).exponential_().log()
    return (logits + noise * (heat if scales else heat > 0)).argmax(-1)


for operator in [
    init_cpu_memory_env,
    *(f for name, f in dict(globals()).items() if name.endswith("_cpu")),
]:
    setattr(torch.ops._C, operator.__name__, operator)


class PlainCpu(CpuPlatform):
    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch.object(cls, "get_cpu_architecture", return_value=CpuArchEnum.OTHER):
            super().check_and_update_config(vllm_config)  # on x86 it would ask for Triton
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.custom_ops = ["none"]
