"""Refuses at start-up what the plug-in cannot serve, and tells vLLM which graphs it may capture."""

from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode
from vllm.config.utils import is_runtime_default
from vllm.model_executor.models.config import VerifyAndUpdateConfig

from .._format.folders import is_adapter, newer_indexers

ARCHITECTURE = "FulmenForCausalLM"
BASE_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def refusal(what: str) -> ValueError:
    return ValueError(f"fulmen.vllm: {what} is not supported")


def check_architecture(config: dict[str, Any]) -> None:
    if config.get("architectures") != [ARCHITECTURE]:
        raise refusal(f"a model that is no causal language model ({config.get('architectures')})")


class EngineSettings(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        config = model_config.hf_config
        if config.model_type not in BASE_TYPES:
            raise refusal(f"a {config.model_type}, rather than one of {', '.join(BASE_TYPES)},")
        if config.fulmen["stage"] != "sparse":
            raise refusal(f"a model that was saved in the {config.fulmen['stage']} stage")
        if model_config.runner_type == "draft":
            raise refusal("a sparse model as the draft of --speculative-config")
        _check_folder(model_config)

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        parallel, model = vllm_config.parallel_config, vllm_config.model_config
        connector = getattr(vllm_config.kv_transfer_config, "kv_connector", None)
        is_shared = model.hf_config.fulmen["share_every"] > 1
        for is_set, name in [
            (model.runner_type != "generate", "--runner pooling"),
            (
                vllm_config.cache_config.cache_dtype != "auto",
                "a quantised cache (--kv-cache-dtype)",
            ),
            (vllm_config.speculative_config is not None, "--speculative-config"),
            (vllm_config.lora_config is not None, "--enable-lora"),
            (connector is not None, "--kv-transfer-config"),
            (vllm_config.cache_config.kv_offloading_size is not None, "--kv-offloading-size"),
            (parallel.decode_context_parallel_size > 1, "--decode-context-parallel-size"),
            (parallel.prefill_context_parallel_size > 1, "--prefill-context-parallel-size"),
            (parallel.use_ubatching, "--enable-dbo or --ubatch-size"),
            (parallel.pipeline_parallel_size > 1 and is_shared, "a pipeline with share_every"),
        ]:
            if is_set:
                raise refusal(name)
        _allow_whole_graphs(vllm_config)


def _allow_whole_graphs(vllm_config: Any) -> None:
    """A selection reads the step's pages outside the attention layer. torch.compile and piecewise
    graphs would keep the first step's there, while a whole graph is given buffers that last."""
    compilation = vllm_config.compilation_config
    asked = compilation.cudagraph_mode
    if is_runtime_default(asked):
        wants_graphs = vllm_config.optimization_level > 0
        asked = CUDAGraphMode.FULL_DECODE_ONLY if wants_graphs else CUDAGraphMode.NONE
    compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, asked.without_piecewise()


def _check_folder(model_config: Any) -> None:
    """vLLM reads the model's own weight files, and nothing beside them."""
    name, hub = model_config.model, {"revision": model_config.revision}
    if is_adapter(name, hub):
        raise refusal("an adapter's folder (merge the adapter, and save the model)")
    if newer_indexers(name, model_config.hf_config.fulmen, hub):
        raise refusal("a folder with indexers that are newer than its model (save the model again)")
