"""A program as a NumPy function, which runs on arrays and on plain numbers alike."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from phi.compiler.graph import Graph
from phi.compiler.printing import OPERATORS, print_function
from phi.core.support.printed_code import define_function
from phi.kernels.cpu.storage import rounded

NumpyFunction = Callable[[Sequence[Any]], tuple[Any, tuple[Any, ...]]]

_TEMPLATES = {
    **OPERATORS,
    "input": "{0}",
    "input.bool": "np.bool({0})",
    "constant": "np.{dtype}({0})",
    "cast": "np.{dtype}({0})",
    "neg": "-{0}",
    "abs": "abs({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "np.logical_not({0})",
    "div": "np.divide({0}, {1})",
    "div_rounded": "np.divide({0}, {1})",
    "sqrt": "np.sqrt({0})",
    "sqrt_rounded": "np.sqrt({0})",
    # NumPy has no fma. A float32 product is exact in float64; a float64 one is rounded before the sum.
    "fma": "np.{dtype}(np.float64({0}) * np.float64({1}) + np.float64({2}))",
    "multiply_add": "{0} * {1} + {2}",
    "exp": "np.exp({0})",
    "fast_exp2": "np.exp2({0})",
    "log": "np.log({0})",
    "sin": "np.sin({0})",
    "cos": "np.cos({0})",
    "round": "np.{dtype}(rounded({0}, '{to}'))",
    "floor": "np.floor({0})",
    "power": "np.{dtype}(np.float_power({0}, {1}))",
    "maximum": "np.maximum({0}, {1})",
    "minimum": "np.minimum({0}, {1})",
    "round_stochastically.float32": "(({0}.view(np.int32) + {1}.astype(np.int32)) & -65536).view(np.float32)",
    "reinterpret.int32": "np.float32({0}).view(np.int32)",
    "reinterpret.float32": "np.int32({0}).view(np.float32)",
    "block_max": "{0}.max(1, keepdims=True)",  # each block is a row
    "where": "where({0}, {1}, {2})",
}
_NEVER_WARNS_ON_PYTHON_FLOATS = {"input", "where", "add", "sub", "mul"}


def _where(test: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(test, np.ndarray):
        return np.where(test, if_true, if_false)
    return if_true if test else if_false


@functools.lru_cache(maxsize=1024)
def numpy_function(program: Graph) -> NumpyFunction:
    """Takes `program.inputs` in order, elements in the compute type; returns the skip condition and the outputs."""
    function = define_function(
        "functor",
        print_function(program, list(program.inputs), _TEMPLATES),
        {"np": np, "where": _where, "rounded": rounded},
    )
    if all(step.operation in _NEVER_WARNS_ON_PYTHON_FLOATS and not step.per_element for step in program.instructions):
        return function
    return np.errstate(all="ignore")(function)  # NaN and inf are results here, as in torch
