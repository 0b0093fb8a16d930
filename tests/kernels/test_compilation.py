import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch

import deltatopic_scvi
from deltatopic_scvi import _compiled
from deltatopic_scvi.kernels import _jit, _threads
from tests.small import ROOT, run_python


def add_one(number):
    return number + 1


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """A function that runs `add_one` as a new process would, and says whether it had to be compiled."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(_compiled, "_KERNELS", tmp_path)

    def count():
        _compiled._source_digest.cache_clear()
        function = _compiled.compiled(add_one)
        assert function(1) == 2
        return sum(function.stats.cache_misses.values())

    yield count
    _compiled._source_digest.cache_clear()


def test_editing_any_kernel_file_outdates_the_cache(compilations, tmp_path):
    assert [compilations(), compilations()] == [1, 0]
    (tmp_path / "_called_into.py").write_text("WIDTH = 8")
    assert [compilations(), compilations()] == [1, 0]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:999] + bytes(99) + data[1098:]]
)
def test_a_damaged_cache_is_made_again(compilations, tmp_path, damage):
    compilations()
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


@pytest.mark.parametrize("home_is_writable", [True, False])
def test_a_read_only_install_runs_and_caches_in_the_home_folder_if_it_can(tmp_path, home_is_writable):
    package, home = tmp_path / "site" / "deltatopic_scvi", tmp_path / "home"
    shutil.copytree(
        Path(deltatopic_scvi.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in a folder's place stops root from writing there too.
    for part in ("kernels", "tl"):
        (package / part / "__pycache__").touch()
    home.mkdir() if home_is_writable else home.touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache")}
    code = """
import torch
from deltatopic_scvi import kernels, tl
kernels.spike_slab(*torch.ones(5, 100), 1.0), tl.gsea
"""
    result = run_python(code, cwd=package.parent, env=environment)
    assert result.returncode == 0, result.stderr
    assert any(tmp_path.rglob("*.nbc")) == home_is_writable


def test_the_vector_width_follows_numbas_target_and_changes_no_result(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    check = """
from deltatopic_scvi.kernels._simd import WIDTH
from tests.kernels import test_dirichlet_multinomial as tests
tests.test_values_and_gradients_equal_pyros(tests.dirichlet_multinomial, 0)
print(WIDTH)
"""
    result = run_python(check, env=environment, cwd=ROOT)
    assert result.stdout.strip() == "16", result.stderr


def test_the_users_thread_limit_holds():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        assert _jit.thread_count() == 1
        torch.set_num_threads(numba.config.NUMBA_NUM_THREADS + 1)
        assert _jit.thread_count() == numba.get_num_threads()
    finally:
        torch.set_num_threads(before)


@_jit.kernel
def count_visits(thread, n_threads, visits, n_floats):
    first, last = _jit.share(len(visits), thread, n_threads)
    for item in range(first, last):
        visits[item] += len(np.empty(n_floats))


@pytest.mark.parametrize("openmp", [_threads.OPENMP, 0], ids=["torch's threads", "our pool"])
def test_every_part_runs_once_from_any_thread_and_failures_come_back(monkeypatch, openmp):
    monkeypatch.setattr(_threads, "OPENMP", openmp)
    monkeypatch.setattr(_jit, "thread_count", lambda: 3)

    def visit(n_items):
        visits = np.zeros(n_items)
        count_visits(visits, 1)
        return (visits == 1).all()

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(visit, range(40)))
        with pytest.raises(MemoryError):
            pool.submit(count_visits, np.zeros(9), 2**57).result()


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="only Linux forks by default")  # noqa: PTH110
def test_kernels_run_after_a_fork_and_in_threads_and_load_no_threading_layer():
    code = """
import os, signal, numba, torch
from concurrent.futures import ThreadPoolExecutor

def draw(_=None):
    from deltatopic_scvi.kernels import spike_slab
    return float(spike_slab(*torch.ones(5, 100_000), 1.0)[0].mean())

def works_in_a_fork():
    if os.fork() == 0:
        signal.alarm(100)
        os._exit(int(not 1 < draw() < 3))
    return os.wait()[1] == 0

torch.set_num_threads(2)
torch.ones(10**6).exp()
assert works_in_a_fork(), "imported after the fork"
assert len(set(ThreadPoolExecutor(2).map(draw, range(50)))) == 1
assert works_in_a_fork(), "imported before the fork"
numba.threading_layer()
"""
    assert "Threading layer is not initialized" in (stderr := run_python(code).stderr), stderr
