import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1]))
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that a test can look into the engine
os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"


@pytest.fixture
def saved(tmp_path):
    """Saves a small random sparse model, and returns it."""
    from fulmen import hf
    from tiny_models import save_with_tokenizer, tiny

    def save(family="llama", sizes=None, **settings):
        sizes = {"head_dim": 32, "max_position_embeddings": 256} | (sizes or {})
        model = tiny(family, **sizes)
        # With few heads, many scores would tie at 0.
        hf.attach(model, **{"num_heads": 16, "topk": 12, "stage": "sparse"} | settings)
        save_with_tokenizer(model, tmp_path)
        return model

    return save
