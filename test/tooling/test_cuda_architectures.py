"""The architectures that setup.py builds for."""

import runpy
from pathlib import Path

import pytest

choose = runpy.run_path(Path(__file__).parents[2] / "tools" / "cuda_architectures.py")["choose"]


def test_a_containers_list_loses_the_old_ones_and_says_so(capsys):
    assert choose("7.5 8.0 9.0 10.0 12.0+PTX", []) == "8.0;9.0;10.0;12.0+PTX"
    assert "Left out 7.5:" in capsys.readouterr().err
    assert choose("Volta;Turing+PTX;Hopper;9.0a", []) == "Hopper;9.0a"


def test_a_list_with_none_that_fits_is_refused():
    with pytest.raises(SystemExit, match="8.0 or newer, and TORCH_CUDA_ARCH_LIST is '7.0;7.5'"):
        choose("7.0;7.5", [(9, 0)])


@pytest.mark.parametrize("requested", [None, ""])
def test_the_default_is_this_machines_gpus(requested):
    assert choose(requested, [(9, 0), (7, 5), (8, 6), (9, 0)]) == "8.6;9.0"
    assert choose(requested, [(7, 5)]) == "8.0;9.0+PTX"
