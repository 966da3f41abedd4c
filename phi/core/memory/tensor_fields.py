"""Where torch keeps a tensor's fields in memory, for generated code that reads thousands of them at once.

None of it is promised by torch. So each place is found in tensors of known contents, and any doubt gives None.
"""

import ctypes
import functools
import platform
import sys
from typing import Any, NamedTuple

import torch

from phi.core.torch_internals import extension_library

INLINE_RANK = 5  # a tensor of more dimensions keeps them elsewhere
KIND_MASK = (1 << 40) - 1  # the dtype and the device, without the flags that share their word
_SEARCHED = 20  # words, fewer than a TensorImpl or an AutogradMeta has
_SEARCHED_IN_STORAGE = 10
_HOST = 0x01FF00  # a device: its type, its index of -1, and that there is one


class TensorFields(NamedTuple):
    """Offsets count bytes."""

    type: int  # in a Python object
    impl: int
    length: int  # in a Python list, whose next word points to the items
    rank: int  # in the TensorImpl
    sizes: int
    strides: int
    offset: int
    kind: int
    keys: int  # dispatch keys, which tell sparse, nested, negated and wrapped tensors from plain ones
    storage: int
    autograd: int
    counter: int
    owner: int  # its Python object, if it has one; the lowest bit may be a flag
    grad: int  # in the AutogradMeta
    version: int  # in the counter
    data: int  # in the StorageImpl; a lazy clone changes the two words after it
    capacity: int
    no_tensor: int  # the TensorImpl of a grad that is None
    get_data_ptr: int  # the addresses of C functions: one of torch's stable ones, and three of Python's
    get_hashed_item: int
    dict_size: int
    next_item: int


@functools.cache
def tensor_fields() -> TensorFields | None:
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    if platform.python_implementation() != "CPython" or not has_gil or sys.maxsize < 2**32 or sys.byteorder != "little":
        return None
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            return _find()
    except (AttributeError, OSError, RuntimeError, TypeError, ValueError):
        return None


def _find() -> TensorFields:
    probe = torch.zeros(9000, dtype=torch.float32).as_strided((2, 3, 4, 5, 6), (1009, 211, 43, 7, 1), 77)
    header, words = _words(id(probe), 4), _impl_words(probe)
    rank = _only(at for at in range(_SEARCHED) if words[at : at + 6] == [INLINE_RANK, *probe.shape])
    sizes, strides, kind, keys = rank + 1, rank + 6, rank + 13, rank + 14
    _require(_words(_impl(probe), kind)[strides:] == [*probe.stride(), 77, probe.numel()])

    def kind_and_keys(tensor: torch.Tensor) -> tuple[int, int]:
        found = _words(_impl(tensor), keys + 1)
        return found[kind] & KIND_MASK, found[keys]

    plain, wide = probe.contiguous(), probe.to(torch.complex64)
    others = (probe.double(), probe.half(), probe.bfloat16(), probe.to("meta"), wide, wide.conj(), wide.conj().imag)
    _require(kind_and_keys(plain) == kind_and_keys(probe) and kind_and_keys(plain)[0] >> 16 == _HOST)
    _require(len(set(map(kind_and_keys, (plain, *others)))) == 1 + len(others))

    alias, stranger = probe.detach(), probe.data
    counter = _only(at for at in range(2, rank) if _impl_words(alias)[at] == words[at] != _impl_words(stranger)[at])
    for _ in range(1234 - probe._version):
        torch.autograd.graph.increment_version(probe)
    version = _only(at for at, word in enumerate(_words(words[counter], 3)) if word & 0xFFFFFFFF == 1234)

    before = _impl_words(plain)
    after = _impl_words(plain.requires_grad_())
    autograd = _only(at for at in range(2, rank) if after[at] and not before[at])
    without = _words(after[autograd], _SEARCHED)

    def with_grad(given: torch.Tensor) -> tuple[list[int], int]:
        plain.grad = given
        return _words(after[autograd], _SEARCHED), _impl(given)

    grad = _first_in_both(*map(with_grad, [torch.zeros_like(plain), torch.zeros_like(plain)]))

    owner = _only(at for at in range(2, rank) if words[at] & ~1 == id(probe))
    storage = _first_in_both(*((_impl_words(each), each.untyped_storage()._cdata) for each in (probe, plain)))
    memories = [(_words(x._cdata, _SEARCHED_IN_STORAGE), x) for x in (probe.untyped_storage(), plain.untyped_storage())]
    data = _first_in_both(*((described, memory.data_ptr()) for described, memory in memories))
    capacity = _first_in_both(*((described, memory.nbytes()) for described, memory in memories))

    described, clone = memories[1][0], plain.detach()._lazy_clone()
    _require(
        _words(memories[1][1]._cdata, data + 3)[data + 1 :] != described[data + 1 : data + 3] and clone.numel() > 0
    )

    listed = [probe, plain, *[None] * 75]
    length = _words(id(listed), 4).index(77, 1)
    _require(_words(_words(id(listed), length + 2)[-1], 2) == [id(probe), id(plain)])

    places = (
        header.index(id(torch.Tensor)),
        header.index(_impl(probe)),
        length,
        rank,
        sizes,
        strides,
        strides + 5,
        kind,
        keys,
    )
    functions = (
        ctypes.CDLL(extension_library())["aoti_torch_get_data_ptr"],
        ctypes.pythonapi["_PyDict_GetItem_KnownHash"],
        ctypes.pythonapi["PyDict_Size"],
        ctypes.pythonapi["PyDict_Next"],
    )
    offsets = [8 * word for word in (*places, storage, autograd, counter, owner, grad, version, data, capacity)]
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    fields = TensorFields._make([*offsets, without[grad], *addresses])
    _try_functions(fields, probe)
    return fields


def _try_functions(fields: TensorFields, probe: torch.Tensor) -> None:
    """Call them as generated code will: with a tensor's id for its hash, and expecting a borrowed reference."""
    word, address = ctypes.c_void_p, ctypes.c_void_p()
    get_data_ptr = ctypes.PYFUNCTYPE(ctypes.c_int32, word, word)(fields.get_data_ptr)
    _require(get_data_ptr(id(probe) + fields.impl, ctypes.byref(address)) == 0 and address.value == probe.data_ptr())

    get_hashed_item = ctypes.PYFUNCTYPE(word, word, word, word)(fields.get_hashed_item)
    state = {probe: (item := object())}
    references = sys.getrefcount(item)
    _require(get_hashed_item(id(state), id(probe), id(probe)) == id(item) and sys.getrefcount(item) == references)


def _impl(tensor: Any) -> int:
    return int(tensor._cdata)


def _impl_words(tensor: torch.Tensor) -> list[int]:
    return _words(_impl(tensor), _SEARCHED)


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _first_in_both(one: tuple[list[int], int], other: tuple[list[int], int]) -> int:
    """Each is words and the value to find. One would not do: a word that torch leaves unset may hold any address."""
    _require(one[1] != other[1])
    return list(zip(one[0], other[0], strict=True)).index((one[1], other[1]))


def _only(found: Any) -> int:
    (index,) = found
    return int(index)


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("this torch lays its tensors out in another way")
