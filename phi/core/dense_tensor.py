"""A tensor as kernels see it: torch's memory, with phi's description."""

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from phi.core import torch_internals
from phi.core.dtype import DataType, dtype_of
from phi.core.errors import InvalidArgumentError
from phi.core.layout import Layout
from phi.core.memory.dlpack import from_dlpack
from phi.core.memory.foreign import ForeignArray, view_array
from phi.core.meta import TensorMeta, check_rank
from phi.core.place import HOST, Place, place_of, place_of_device
from phi.core.strides import Dims


class DenseTensor:
    """Wraps a torch tensor, a NumPy array or any DLPack object, without copying it."""

    __slots__ = ("_data", "_place")
    _data: torch.Tensor
    _place: Place

    def __init__(self, source: object) -> None:
        view = adopt(source)
        if isinstance(view, ForeignArray):
            raise InvalidArgumentError(
                f"the array {view.obstacle}, so a DenseTensor cannot wrap it without a copy; "
                "pass the array itself to phi.run, which makes the copy and reports it"
            )
        self._data, self._place = view.data, view.place

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def meta(self) -> TensorMeta:
        return TensorMeta(self.dims, self.dtype, self.place, self.strides, self.offset)

    @property
    def dims(self) -> Dims:
        return tuple(self._data.shape)

    @property
    def strides(self) -> Dims:
        return self._data.stride()

    @property
    def offset(self) -> int:
        return int(self._data.storage_offset())

    @property
    def dtype(self) -> DataType:
        return dtype_of(self._data.dtype)

    @property
    def place(self) -> Place:
        return self._place

    @property
    def layout(self) -> Layout:
        return self.meta.layout

    @property
    def numel(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return self.meta.is_contiguous

    @property
    def version(self) -> int:
        """torch's count of in-place writes. Inference tensors keep none, and report 0."""
        return torch_internals.version_of(self.data)

    def numpy(self) -> npt.NDArray[Any]:
        """A NumPy view of the same memory. Raises where that would take a copy."""
        data = self.data
        if self.place != HOST:
            raise InvalidArgumentError(f"NumPy cannot view memory on {self.place}; copy it with .data.cpu()")
        if not self.dtype.has_numpy_dtype:
            raise InvalidArgumentError(f"NumPy has no {self.dtype}; convert it with .data.float()")
        _check_not_lazy(data)
        return data.detach().numpy()

    def shares_buffer_with(self, other: object) -> bool:
        """Whether both are views of one allocation, even if they have no element in common."""
        mine, theirs = self.data.untyped_storage(), DenseTensor(other).data.untyped_storage()
        start = max(mine.data_ptr(), theirs.data_ptr())
        end = min(mine.data_ptr() + mine.nbytes(), theirs.data_ptr() + theirs.nbytes())
        return mine is theirs or (mine.device == theirs.device and start < end)

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        _check_not_lazy(self.data)
        return self.data.detach().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.data.__dlpack_device__()

    def __repr__(self) -> str:
        return repr(self.meta).replace("TensorMeta", "DenseTensor", 1)


def wrap(data: torch.Tensor, place: Place) -> DenseTensor:
    """Wrap a tensor that is known to be dense. The place is explicit, since `emulate_gpu` hides it from torch."""
    tensor = DenseTensor.__new__(DenseTensor)
    tensor._data, tensor._place = data, place
    return tensor


def adopt(source: object) -> DenseTensor | ForeignArray:
    """View `source` where it lies."""
    if isinstance(source, DenseTensor):
        # `model.to(...)` moves a param under its wrapper.
        return source if source.data.device == source.place.device else adopt(source.data)
    if isinstance(source, torch.Tensor):
        check_dense(source)
        return wrap(source, place_of(source))
    if not isinstance(source, np.ndarray):
        if not hasattr(source, "__dlpack__"):
            raise InvalidArgumentError(
                f"expected a torch tensor, a NumPy array or a DLPack object, not {type(source).__name__}"
            )
        source = from_dlpack(source)
    view = view_array(source) if isinstance(source, np.ndarray) else source
    if isinstance(view, ForeignArray):
        return view
    check_dense(view)
    return wrap(view, place_of_device(view.device))


def check_dense(tensor: torch.Tensor) -> None:
    """Refuse a torch tensor that is not plain strided memory on a CPU or GPU."""
    if tensor.is_nested:
        raise InvalidArgumentError("a nested tensor is not supported; pass its parts one at a time")
    if tensor.layout is not torch.strided:
        raise InvalidArgumentError(f"a sparse or opaque tensor ({tensor.layout}) is not supported; use .to_dense()")
    if tensor.is_meta:
        raise InvalidArgumentError("a meta tensor has no data; to plan without data, give phi.explain a TensorMeta")
    if torch_internals.is_wrapper_type(type(tensor)):
        raise InvalidArgumentError(f"a {type(tensor).__name__} has no memory of its own; pass the tensor that it wraps")
    if torch_internals.is_lazy_zeros(tensor):
        raise InvalidArgumentError("the tensor is one of autograd's zeros without memory; use .clone()")
    check_rank(tensor.ndim)
    place_of_device(tensor.device)
    dtype_of(tensor.dtype)
    try:
        if not tensor.data_ptr():
            tensor.untyped_storage().data_ptr()  # only this raises for a functionalized tensor
    except RuntimeError as error:
        raise InvalidArgumentError("the tensor has no storage, as under torch.vmap or torch.func") from error


def speaks_for_itself(kind: type[Any]) -> bool:
    """False if `__torch_function__` may answer with another tensor's dims and address, unseen by code in C++."""
    ours, plain = (getattr(each.__torch_function__, "__func__", None) for each in (kind, torch.Tensor))
    return ours is plain or kind.__torch_function__ is torch.nn.Parameter.__torch_function__


class Signs(NamedTuple):
    """How a view's values differ from the bytes in its memory."""

    conjugated: bool = False
    negated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Signs":
        return cls(tensor.is_conj(), tensor.is_neg())


NO_SIGNS = Signs()


def lazy_sign(tensor: torch.Tensor) -> str | None:
    """The same in words, if they differ."""
    if tensor.is_conj():
        return "is lazily conjugated"
    return "is lazily negated" if tensor.is_neg() else None


def _check_not_lazy(tensor: torch.Tensor) -> None:
    if reason := lazy_sign(tensor):
        raise InvalidArgumentError(f"the tensor {reason}, which only torch can view; use .resolve_conj().resolve_neg()")
