"""A tensor argument, and its place in a storage of noise."""

import math
from dataclasses import dataclass

import numpy as np
import torch

import phi
from tests.support import EMULATED

NOT_IN_NUMPY = {torch.bfloat16, torch.complex32, torch.float8_e4m3fn, torch.float8_e5m2}
NUMPY_KINDS = ("numpy", "reversed numpy", "read-only numpy")
MARGIN = 64  # elements of noise on each side


@dataclass(eq=False)
class Operand:
    own: torch.Tensor  # its values on the host, with size 1 where it is expanded
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    kind: str = "torch"  # or "dense", "conjugated", "negated", or one of NUMPY_KINDS
    on_host: bool = False

    @property
    def values(self):
        return self.own.expand(self.dims)

    @property
    def dtype(self):
        return self.own.dtype

    def __repr__(self):
        where = " on the host" if self.on_host else ""
        return f"<{self.kind}{where} {self.dtype} {self.dims} strides {self.strides}>".replace("torch.", "")


class Placed:
    """An operand in memory. `given` is what a call gets. With no margin, a memory checker sees a stray read too."""

    def __init__(self, operand, device, shift, margin):
        self.operand, self._offset = operand, margin + shift
        reach = 1 + sum((size - 1) * stride for size, stride in zip(operand.own.shape, operand.strides, strict=True))
        nbytes = (self._offset + (reach if operand.own.numel() else 0) + margin) * operand.dtype.itemsize
        self._before = torch.empty(math.ceil(nbytes / 16) * 2, dtype=torch.long).random_().view(torch.uint8)
        kind, own = operand.kind, operand.own
        in_memory = {"conjugated": torch.conj, "negated": torch.neg, "reversed numpy": _reversed}.get(kind)
        self._view_of(self._before).copy_(in_memory(own) if in_memory else own)
        self.storage = self._before.to("cpu" if operand.on_host else device, copy=True)
        self.view = self._view_of(self.storage).expand(operand.dims)
        self.given = _GIVERS[kind](self.view)
        self._version = self.view._version

    def check(self, name, written):
        after = self.storage.to("cpu", copy=True)
        if written:
            self._view_of(self._before).copy_(self._view_of(after))
        assert torch.equal(after, self._before), f"memory {'around' if written else 'in or around'} {name} was written"

    @property
    def version_rose(self):
        return self.operand.kind in NUMPY_KINDS or self.view._version > self._version

    def _view_of(self, storage):
        return storage.view(self.operand.dtype).as_strided(self.operand.own.shape, self.operand.strides, self._offset)


def _reversed(tensor):
    return torch.from_numpy(tensor.numpy()[::-1].copy())


def _read_only(view):
    array = view.numpy()
    array.flags.writeable = False
    return array


_GIVERS = {
    "torch": lambda view: view,
    "dense": phi.DenseTensor,
    "conjugated": torch.conj,
    "negated": torch._neg_view,
    "numpy": torch.Tensor.numpy,
    "reversed numpy": lambda view: view.numpy()[::-1],
    "read-only numpy": _read_only,
}


def as_torch(result):
    """Where it lies, unless torch cannot view it."""
    if isinstance(result, np.ndarray):
        viewable = result.flags.writeable and min(result.strides, default=0) >= 0
        return torch.from_numpy(result if viewable else result.copy())
    return result.data if isinstance(result, phi.DenseTensor) else result


def host_copy(result):
    if isinstance(result, float):
        return torch.tensor(result, dtype=torch.float64)
    tensor = as_torch(result).resolve_conj().resolve_neg()
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.cpu())


def can_be_on_host(dtype):
    """Under emulation, only NumPy arrays count as the host's."""
    return not EMULATED or dtype not in NOT_IN_NUMPY


def values_of(argument):
    """A tensor, a number or None."""
    return argument.values if isinstance(argument, Operand) else argument


def number_in(argument):
    return argument.values.flatten()[0].item() if isinstance(argument, Operand) else argument
