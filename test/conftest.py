import ctypes
import itertools
import os

import backends
import pytest
import ranks
import spoiling
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=80,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever of our modules are loaded. The examples would
# then change with the order of the tests, and with any edit.
providers.is_local_module_file = lambda path: False

# A cached graph would skip the tracing under test.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
# Inductor's own loops are not under test, and without vectors they compile much sooner.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# glibc would map and unmap each of the references' large temporaries, page by page.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
    mallopt(M_TRIM_THRESHOLD, 2**30), mallopt(M_MMAP_THRESHOLD, 2**30)
# Deterministic mode refuses cuBLAS without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# NVIDIA's containers turn TF32 on through these, and the fp32 tests hold results to fp32's error.
for name in ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"):
    os.environ.pop(name, None)
torch.backends.cuda.matmul.allow_tf32 = False


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=["cpu", "emulated", "cuda"])
    parser.addoption("--part", choices=["quick", "rest"], help="of the tests; default: both")


def pytest_collection_modifyitems(config, items):
    """The quick part has three cases of each test, spread over its matrix."""
    if (part := config.getoption("part")) is None:
        return
    quick = set()
    for _, group in itertools.groupby(items, lambda item: (item.path, item.originalname)):
        cases = [item for item in group if not item.get_closest_marker("slow")]
        quick.update(cases[:1] + cases[len(cases) // 2 :][:1] + cases[-1:])
    is_run = {item: (item in quick) == (part == "quick") for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not is_run[item]])
    items[:] = filter(is_run.get, items)


def pytest_generate_tests(metafunc):
    if sizes := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("group", sizes.args, ids=lambda size: f"{size}ranks")
    if "backend" not in metafunc.fixturenames:
        return
    only = metafunc.definition.get_closest_marker("backends")
    slow = {"emulated"} if metafunc.definition.get_closest_marker("models") else ()
    names = metafunc.config.getoption("backend") or [n for n in backends.NAMES if n not in slow]
    chosen = [name for name in names if only is None or name in only.args]
    metafunc.parametrize("backend", chosen, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not (marker := pyfuncitem.get_closest_marker("ranks")):
        return None
    arguments = dict(pyfuncitem.callspec.params)
    size, backend = arguments.pop("group"), arguments.pop("backend", "cpu")
    ranks.run(pyfuncitem.obj, size, backend, arguments, **marker.kwargs)
    return True


@pytest.fixture
def backend(request):
    with backends.use(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_memory():
    """New outputs and workspaces start as NaN, so an element that no kernel wrote shows."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def spoiled_results_fail(monkeypatch):
    spoiling.spoil_every_comparison(monkeypatch)
