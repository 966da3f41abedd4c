"""phi: a kernel registry for tensors, on PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

# First, so that a bad variable is refused at once, and with a short traceback.
from phi.core.flags import flags, get_flags, set_flags
from phi.core.support.moved import keep_names

# isort: split
from phi import functor, nn, optim
from phi import interop as interop  # sets the registry's hooks
from phi import ops as ops  # registers the built-in ops and kernels
from phi.core.dense_tensor import DenseTensor
from phi.core.dtype import DataType
from phi.core.errors import (
    AlreadyExistsError,
    CopyForbiddenError,
    FallbackWarning,
    HostMemoryError,
    InvalidArgumentError,
    NonFiniteError,
    NotFoundError,
    PatchWarning,
    PhiError,
    PluginWarning,
    UnsupportedError,
)
from phi.core.layout import Layout
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.place import Backend, Place
from phi.core.tensor_list import TensorList
from phi.debug.explain import explain
from phi.debug.trace import trace
from phi.functor.rows import DimOrder, Draws, PerRow, Prefix
from phi.kernels.define.elementwise import elementwise
from phi.kernels.define.rowwise import rowwise
from phi.optim.define.decorator import optimizer
from phi.optim.define.markers import FirstMoment, Matrix, NoneIfZero, SecondMoment, State
from phi.patching.patch import patch, unpatch
from phi.patching.trainer import patch_trainer
from phi.registry.define.kernel import Arg, Kernel
from phi.registry.define.key import KernelKey
from phi.registry.define.op import UNCHANGED
from phi.registry.define.plugins import list_plugins
from phi.registry.define.schema import Runtime
from phi.registry.define.table import keep_as_built_in, list_kernels, register_kernel, register_op, unregister
from phi.registry.execute.output import OutputTensor
from phi.registry.run import run

if TYPE_CHECKING:
    from phi import testing
else:

    def __getattr__(name: str) -> Any:
        """`phi.testing` is imported on first use."""
        if name != "testing":
            raise AttributeError(f"module 'phi' has no attribute {name!r}")
        return importlib.import_module("phi.testing")


keep_as_built_in()
keep_names(
    {
        "functor.complex_value": "compiler.complex_value",
        "functor.value": "compiler.value",
        "kernels.elementwise": "kernels.define.elementwise",
        "optim.adam": "optim.rules.adam",
        "optim.radam": "optim.rules.radam",
        "registry.event": "registry.observe.event",
        "registry.output": "registry.execute.output",
        **{f"registry.{name}": f"registry.define.{name}" for name in ("kernel", "key", "op", "plugins", "table")},
    }
)

__version__ = "0.1.0"

__all__ = [
    "UNCHANGED",
    "AlreadyExistsError",
    "Arg",
    "Backend",
    "CopyForbiddenError",
    "DataType",
    "DenseTensor",
    "DimOrder",
    "Draws",
    "FallbackWarning",
    "FirstMoment",
    "HostMemoryError",
    "InvalidArgumentError",
    "Kernel",
    "KernelKey",
    "Layout",
    "Matrix",
    "NonFiniteError",
    "NoneIfZero",
    "NotFoundError",
    "NumberMeta",
    "OutputTensor",
    "PatchWarning",
    "PerRow",
    "PhiError",
    "Place",
    "PluginWarning",
    "Prefix",
    "Runtime",
    "SecondMoment",
    "State",
    "TensorList",
    "TensorMeta",
    "UnsupportedError",
    "elementwise",
    "explain",
    "flags",
    "functor",
    "get_flags",
    "list_kernels",
    "list_plugins",
    "nn",
    "optim",
    "optimizer",
    "patch",
    "patch_trainer",
    "register_kernel",
    "register_op",
    "rowwise",
    "run",
    "set_flags",
    "testing",
    "trace",
    "unpatch",
    "unregister",
]
