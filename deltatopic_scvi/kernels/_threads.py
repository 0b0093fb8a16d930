"""The threads that kernels run on: torch's own, so that no second set competes or clashes with them.

Numba's threading layers are never loaded. One aborts after a fork, one aborts under two Python threads, and on
macOS one brings a second OpenMP.
"""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from .._compiled import numba_thread_limit

intrinsic: Callable[..., Any] = extending.intrinsic

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_BYTES, _INT, _LONG = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)
_TASK = ir.FunctionType(ir.VoidType(), [_BYTES])
_GOMP_PARALLEL = ir.FunctionType(ir.VoidType(), [_TASK.as_pointer(), _BYTES, _INT, _INT])


def _find_openmp() -> int:
    """The address of the call that starts a parallel region in torch's OpenMP, or 0, as on Windows."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


OPENMP = _find_openmp()


def _forked_from_openmp() -> bool:
    """Whether this is a fork of a process that has OpenMP. It asks Linux, as the fork came before our import."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        return (
            bool(flags & _FORKED_WITHOUT_EXEC)
            and b"libgomp" in Path(f"/proc/{os.getppid()}/maps").read_bytes()
        )
    except OSError:
        return False


def _keep_to_one_thread() -> None:
    """A fork copies OpenMP's list of threads but not the threads, and torch would wait for them for ever."""
    global _forked
    _forked = True
    torch.set_num_threads(1)


_forked = False
if _forked_from_openmp():
    _keep_to_one_thread()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_to_one_thread)


def thread_count() -> int:
    """The tightest of the user's limits on torch and on numba."""
    return 1 if _forked else min(torch.get_num_threads(), numba_thread_limit())


def on_openmp_team(function: Any) -> Any:
    """For compiled code: `succeeded = run(OPENMP, n_threads, arguments)`.

    It calls the compiled `function(thread, n_threads, *arguments)` once for each `thread`, side by side.
    """

    @intrinsic
    def run(typing: Any, _openmp: Any, _n_threads: Any, arguments: Any) -> Any:
        kinds = (types.int64, types.int64, *arguments)
        called: Any = types.Dispatcher(function).get_call_type(typing, kinds, {})

        def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            openmp, n_threads, packed = values
            # What the team shares: the next part to take, whether all went well, and the call's arguments.
            fields = [_LONG(0), _INT(1), n_threads, packed]
            job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
            task = _define_task(context, builder.module, function.overloads[called.args], job.type)
            builder.call(
                builder.inttoptr(openmp, _GOMP_PARALLEL.as_pointer()),
                [task, builder.bitcast(job, _BYTES), builder.trunc(n_threads, _INT), _INT(0)],
            )
            return builder.icmp_signed("!=", builder.load(cgutils.gep_inbounds(builder, job, 0, 1)), _INT(0))

        return types.boolean(types.uintp, types.int64, arguments), lower

    return run


def _define_task(context: Any, module: Any, code: Any, job_type: Any) -> Any:
    """What each thread runs. It takes parts until none is left, since OpenMP may grant fewer threads."""
    task = ir.Function(module, _TASK, module.get_unique_name("task"))
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    job = builder.bitcast(task.args[0], job_type)
    next_part, succeeded, n_parts, packed = (cgutils.gep_inbounds(builder, job, 0, i) for i in range(4))
    take, work, done = (task.append_basic_block() for _ in range(3))
    builder.branch(take)

    builder.position_at_end(take)
    part, n_parts = builder.atomic_rmw("add", next_part, _LONG(1), "monotonic"), builder.load(n_parts)
    builder.cbranch(builder.icmp_signed("<", part, n_parts), work, done)

    builder.position_at_end(work)
    arguments = cgutils.unpack_tuple(builder, builder.load(packed), len(code.signature.args) - 2)
    context.add_linking_libs([code.library])
    status, _ = context.call_internal_no_propagate(
        builder, code.fndesc, code.signature, [part, n_parts, *arguments]
    )
    with builder.if_then(status.is_error):
        builder.atomic_rmw("xchg", succeeded, _INT(0), "monotonic")
    builder.branch(take)

    builder.position_at_end(done)
    builder.ret_void()
    return task
