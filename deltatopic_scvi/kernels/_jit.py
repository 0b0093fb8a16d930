"""How the CPU kernels are compiled, threaded and chosen."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
import numpy as np
import torch

_IMPORTING_PROCESS = os.getpid()
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Only `prange` is wanted; the other parallel passes cost compile time and gain nothing here.
_PRANGE_ONLY = dict.fromkeys(
    ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"), False
)

inline: Callable[..., Any] = partial(numba.njit, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
"""Decorates a small function that kernels call."""

worker: Callable[..., Any] = partial(numba.njit, no_cpython_wrapper=True, **_OPTIONS)
"""Decorates one thread's share of a kernel."""


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a `prange` loop over threads, to be called with CPU tensors or arrays.

    The function's first argument is the number of threads, which the caller leaves out.
    """
    compile_ = partial(numba.njit, function, nogil=True, **_OPTIONS)
    serial = compile_()
    try:
        threaded = compile_(parallel=dict(_PRANGE_ONLY), cache=True)
    except RuntimeError:  # neither the install nor the home folder is writable
        threaded = compile_(parallel=dict(_PRANGE_ONLY))

    def run(*arguments: Any) -> Any:
        arrays = [a.detach().contiguous().numpy() if isinstance(a, torch.Tensor) else a for a in arguments]
        # OpenMP's threads don't survive a fork, which Lightning's `ddp_notebook` makes.
        if os.getpid() != _IMPORTING_PROCESS:
            return serial(thread_count(), *arrays)
        with _threads() as n_threads:
            return threaded(n_threads, *arrays)

    return run


def thread_count() -> int:
    """The tightest of the user's limits on torch and on numba."""
    limit = torch.get_num_threads()
    count = min(limit, numba.get_num_threads())
    # Numba's first call resets the OpenMP limit that it shares with torch.
    if torch.get_num_threads() != limit:
        torch.set_num_threads(limit)
    return count


@contextmanager
def _threads() -> Iterator[int]:
    count = thread_count()
    previous = numba.get_num_threads()
    numba.set_num_threads(count)
    try:
        yield count
    finally:
        numba.set_num_threads(previous)


def is_tuned_for(*tensors: torch.Tensor) -> bool:
    """Whether the CPU kernels apply; on other devices and types, the plain torch functions do."""
    return all(tensor.device.type == "cpu" and tensor.dtype == torch.float32 for tensor in tensors)


def empty(*shape: int) -> torch.Tensor:
    """An output for a kernel, whatever torch's default type and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@inline
def share(n_items: int, thread: int, n_threads: int) -> tuple[int, int]:
    """The range of items that one thread works on."""
    part: Any = np.int64(thread)
    return n_items * part // n_threads, n_items * (part + 1) // n_threads
