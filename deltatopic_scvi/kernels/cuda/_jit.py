"""How the Triton kernels are compiled and launched, and how they borrow the CPU kernels' formulas."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

Block: TypeAlias = tl.tensor
"""A number, a pointer or a block of them, inside a kernel."""


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Give a function that launches `function` on a grid, on the card of its first argument."""
    # By default Triton compiles anew for sizes and addresses that divide by 16, which would come at random.
    varying = [name for name, p in inspect.signature(function).parameters.items() if p.annotation is Block]
    compiled = triton.jit(function, do_not_specialize=varying)

    def launch(grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if all(grid):
            with torch.cuda.device_of(arguments[0]):
                compiled[grid](
                    *(a.contiguous() if isinstance(a, torch.Tensor) else a for a in arguments), **constants
                )

    return launch


def ported(formula: Any) -> Any:
    """A CPU kernel's elementwise `inline` function, compiled by Triton."""
    source = formula.py_func
    constants = {name: tl.constexpr(x) for name, x in source.__globals__.items() if isinstance(x, float)}
    operations = {
        "exp": exp,
        "log": log,
        "log1p": log1p,
        "sqrt": sqrt,
        "clip": clip,
        "where_less": where_less,
    }
    names = source.__globals__ | constants | operations | {"tl": tl, "Vector": Block}
    return triton.jit(FunctionType(source.__code__, names, source.__name__))


@triton.jit
def exp(x: Block) -> Block:
    """Of each element."""
    return tl.exp(x)


@triton.jit
def log(x: Block) -> Block:
    """Of each element."""
    return tl.log(x)


@triton.jit
def sqrt(x: Block) -> Block:
    """Of each element."""
    return tl.sqrt(x)


@triton.jit
def log1p(x: Block) -> Block:
    """The factor undoes the rounding of the sum."""
    rounded = (1 + x) - 1
    return tl.where(rounded == 0, x, tl.log(1 + x) * (x / tl.where(rounded == 0, 1, rounded)))


@triton.jit
def clip(x: Block, low: Block, high: Block) -> Block:
    """A NaN stays one."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def where_less(a: Block, b: Block, if_less: Block, otherwise: Block) -> Block:
    """Choose by `a < b`."""
    return tl.where(a < b, if_less, otherwise)
