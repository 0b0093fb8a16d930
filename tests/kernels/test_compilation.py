import os
import shutil
from pathlib import Path

import numba
import pytest
import torch

import deltatopic_scvi
from deltatopic_scvi.kernels._jit import thread_count
from tests.small import run_python

DRAW = """
import torch
from deltatopic_scvi.kernels import spike_slab
def draw():
    return float(spike_slab(*torch.ones(5, 100), 1.0)[0].sum())
"""


def test_a_read_only_install_caches_in_the_home_folder(tmp_path):
    package = tmp_path / "site" / "deltatopic_scvi"
    shutil.copytree(
        Path(deltatopic_scvi.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in the cache folder's place stops root from writing there too.
    (package / "kernels" / "__pycache__").touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "NUMBA_DEBUG_CACHE": "1",
    }
    first, second = (
        run_python(DRAW + "draw()", cwd=package.parent, env=environment).stdout for _ in range(2)
    )
    assert f"data saved to '{tmp_path}" in first
    assert "data loaded" in second
    assert "data saved" not in second


def test_a_narrower_cpu_gives_the_same_result(tmp_path):
    narrow = "from llvmlite import binding\nbinding.get_host_cpu_features = dict\n"
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    check = """
from deltatopic_scvi.kernels._simd import WIDTH
from tests.kernels import test_dirichlet_multinomial as tests
tests.test_values_and_gradients_equal_pyros(tests.dirichlet_multinomial, 0)
print(WIDTH)
"""
    result = run_python(narrow + check, env=environment, cwd=Path(__file__).parents[2])
    assert result.stdout.strip() == "16", result.stderr


def test_the_users_thread_limit_holds():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        assert thread_count() == 1
        torch.set_num_threads(64)
        assert thread_count() == numba.get_num_threads()
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kernels_run_in_a_forked_process():
    fork = """
import os
expected = draw()
if os.fork() == 0:
    os._exit(int(draw() != expected))
print(os.wait()[1])
"""
    assert run_python(DRAW + fork).stdout.strip() == "0"
