"""How the CPU kernels are compiled, threaded and chosen."""

import inspect
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numba
import torch

from .._compiled import OPTIONS, compiled
from . import _threads
from ._threads import thread_count as thread_count

inline: Callable[..., Any] = partial(numba.njit, forceinline=True, no_cpython_wrapper=True, **OPTIONS)
"""Decorates a small function that kernels call."""

worker: Callable[..., Any] = partial(numba.njit, no_cpython_wrapper=True, **OPTIONS)
"""Decorates a larger one."""

# For a torch whose OpenMP we can't reach. Its threads start on first use.
_pool = ThreadPoolExecutor(os.cpu_count(), "deltatopic_scvi")


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile one thread's part of a job, and give a function that runs all parts, on CPU tensors or arrays.

    The first two arguments are `thread` and `n_threads`, which the caller leaves out.
    """
    if list(inspect.signature(function).parameters)[:2] != ["thread", "n_threads"]:
        raise TypeError(f"The kernel {function.__name__} must begin with `thread, n_threads`.")
    part = worker(function)
    on_team = _threads.on_openmp_team(part)

    def enter(openmp: int, thread: int, n_threads: int, arguments: tuple[Any, ...]) -> None:
        if not openmp:
            part(thread, n_threads, *arguments)
        elif not on_team(openmp, n_threads, arguments):
            raise MemoryError("A thread could not get its working memory.")

    # Compiled code is linked by name, so each kernel's entry needs its own.
    enter.__module__, enter.__qualname__ = function.__module__, f"enter{function.__name__}"
    entry = compiled(enter, defined_by=function)

    def run(*arguments: Any) -> None:
        arrays = tuple(
            a.detach().contiguous().numpy() if isinstance(a, torch.Tensor) else a for a in arguments
        )
        n_threads = thread_count()
        if n_threads == 1:
            entry(0, 0, 1, arrays)
        elif _threads.OPENMP:
            entry(_threads.OPENMP, 0, n_threads, arrays)
        else:
            others = [_pool.submit(entry, 0, thread, n_threads, arrays) for thread in range(1, n_threads)]
            entry(0, 0, n_threads, arrays)
            for other in others:
                other.result()

    return run


def is_tuned_for(*tensors: torch.Tensor) -> bool:
    """Whether the CPU kernels apply; on other devices and types, the plain torch functions do."""
    return all(tensor.device.type == "cpu" and tensor.dtype == torch.float32 for tensor in tensors)


def empty(*shape: int) -> torch.Tensor:
    """An output for a kernel, whatever torch's default type and device are."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@inline
def share(n_items: int, thread: int, n_threads: int) -> tuple[int, int]:
    """The range of items that one thread works on."""
    return n_items * thread // n_threads, n_items * (thread + 1) // n_threads
