"""Take a DLPack object's memory without a copy."""

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from phi.core.errors import InvalidArgumentError

_HOST_DEVICE = 1
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("dims", ctypes.c_void_p),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(source: Any) -> torch.Tensor | npt.NDArray[Any]:
    """A torch view of `source`, or a NumPy one where torch cannot have it."""
    try:
        if _torch_can_view(source):
            return torch.from_dlpack(source)  # type: ignore[attr-defined,unused-ignore]
        if source.__dlpack_device__()[0] == _HOST_DEVICE:
            return np.from_dlpack(source)
    except (BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"its DLPack export failed: {error}") from error
    raise InvalidArgumentError("torch cannot view GPU memory that is read-only or has negative strides; copy it first")


def _torch_can_view(source: Any) -> bool:
    """torch aborts the process on a negative stride and ignores the read-only flag, so look before it does."""
    try:
        capsule = source.__dlpack__(max_version=(1, 0))
    except TypeError:  # an exporter from before DLPack 1.0
        capsule = source.__dlpack__()
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(address)
        if versioned.flags & _READ_ONLY:
            return False
        tensor = versioned.tensor
    else:
        tensor = _Tensor.from_address(address)
    return not tensor.strides or all(stride >= 0 for stride in tensor.strides[: tensor.rank])
