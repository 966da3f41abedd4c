"""Compare an optimizer's tensors with a record of them, and gather their addresses. See `cpu/scan_spec.py`.

From Python this takes several calls for each tensor, and longer than a GPU takes to step it.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir

from phi.core.memory.tensor_fields import INLINE_RANK, KIND_MASK, TensorFields
from phi.kernels.cpu import scan_spec as spec
from phi.kernels.cpu.isa import BASELINE
from phi.kernels.cpu.jit.arithmetic.expression import (
    CACHE_LINE,
    I32,
    I64,
    POINTER,
    Expr,
    Term,
    call,
    counting,
    define,
    folding,
    last_index,
    prefetch_line,
    select,
    stack_memory,
)
from phi.kernels.cpu.jit.kernel import ENTRY, compile_for_host
from phi.kernels.cpu.scan_spec import CHANGED, FIRST_STATE, GRAD, PARAM, RAISE_VERSIONS, RECORD, TRAIL, ScanArguments

# After a backward pass none of these objects is in cache, and waiting for each in turn takes most of the time.
_MEMBERS_AHEAD = 6, 3, 1
_RECORDS_AHEAD = 12
_DICT_KEYS = 32  # where a dict points to its entries, which only steers a prefetch
_MULTIPLIER = 0x5851F42D4C957F2D  # odd, so that a change of one field always changes a digest


@functools.cache
def compile_scan(fields: TensorFields, columns: int) -> Callable[[Any], None]:
    """It keeps the GIL, so no object can go away under it."""

    def scan_module(_: object) -> ir.Module:
        module = ir.Module()
        _Scan(define(module, ENTRY), fields, columns).emit()
        return module

    return compile_for_host(scan_module, BASELINE, ctypes.PYFUNCTYPE(None))


def _digest(words: Sequence[Expr]) -> Expr:
    return functools.reduce(lambda digest, word: digest * _MULTIPLIER + word, words)


class _Scan:
    def __init__(self, block: Expr, fields: TensorFields, columns: int) -> None:
        self._builder, self._fields = block.builder, fields
        self._columns, self._record_bytes = columns, 8 * spec.record_words(columns)
        self._written = PARAM, *range(FIRST_STATE, columns)
        self._result = block.at(ScanArguments.result.offset)
        self._given = {
            name: block.at(getattr(ScanArguments, name).offset).load(I64) for name, *_ in ScanArguments._fields_
        }
        self._zero = self._given["task"].like(0)
        self._recording = self._given["task"] == RECORD
        self._gap = [stack_memory(self._builder, 8) for _ in range(2)]  # between written ranges, where a grad last lay
        for bound in self._gap:
            bound.store(self._zero)

    def emit(self) -> None:
        given, builder = self._given, self._builder
        with builder.if_then((given["task"] == RAISE_VERSIONS).value):
            with counting(self._zero, given["members"]) as member:
                self._raise_versions(self._record(member))
            builder.ret_void()
        with builder.if_then((given["groups"] != 0).value):
            self._scan_groups()
        self._result.store(self._zero)
        with counting(self._zero, given["members"]) as member:
            _prefetch(self._record(member + _RECORDS_AHEAD), self._record_bytes)
            self._prefetch_ahead_of(member)
            self._scan_member(member)
        builder.ret_void()

    def _scan_groups(self) -> None:
        count, key, key_hash = (_word(self._given["listed"], 8 * at) for at in range(3))
        groups = self._items_of(self._given["groups"], count)

        def scan_group(index: Expr, cursor: list[Expr]) -> list[Expr]:
            group, copy, length = (_word(cursor[0], 8 * at) for at in range(3))
            self._insist(_word(groups + index * 8) == group)
            self._compare_dicts(group, copy)
            params = self._call(self._fields.get_hashed_item, group, key, key_hash)
            self._insist(params != 0)
            items = self._items_of(params, length)
            with counting(self._zero, length * 8, 8) as offset:
                self._insist(_word(items + offset) == _word(cursor[0] + offset, 24))
            return [cursor[0] + (length + 3) * 8]

        folding(self._zero, count, 1, [self._given["listed"] + 24], scan_group)

    def _compare_dicts(self, *dicts: Expr) -> None:
        """Both have the very same keys and values, in one order."""
        size, other_size = (self._call(self._fields.dict_size, each) for each in dicts)
        self._insist(size == other_size)
        found = [stack_memory(self._builder, 24) for _ in dicts]  # a position, a key and a value
        for memory in found:
            memory.store(self._zero)
        with counting(self._zero, size):
            for each, memory in zip(dicts, found, strict=True):
                self._call(self._fields.next_item, each, memory, memory.at(8), memory.at(16))
            for at in (8, 16):
                self._insist(found[0].at(at).load(I64) == found[1].at(at).load(I64))

    def _items_of(self, listed: Expr, length: Expr) -> Expr:
        self._insist(_word(listed, self._fields.type) == id(list))
        self._insist(_word(listed, self._fields.length) == length)
        return _word(listed, self._fields.length + 8)

    def _raise_versions(self, record: Expr) -> None:
        with self._builder.if_then((_word(record, 8 * spec.IS_PRESENT) != 0).value):
            for column in self._written:
                counter = _word(self._trail(record, column, 1).load(I64), self._fields.counter)
                with self._builder.if_then((counter != 0).value):
                    self._builder.atomic_rmw("add", _field(counter, self._fields.version).value, I32(1), "monotonic")

    def _prefetch_ahead_of(self, member: Expr) -> None:
        """All but the grads are where they were last time. Those are followed in stages."""
        fields, last = self._fields, self._given["members"] - 1
        far, near, next_one = (self._record((member + ahead).intrinsic("smin", last)) for ahead in _MEMBERS_AHEAD)
        for column in range(self._columns):
            sizes = (
                (fields.grad + 8, 3 * CACHE_LINE, 40) if column == GRAD else (24, fields.keys + 8, fields.capacity + 8)
            )
            for at, size in enumerate(sizes):
                _prefetch(self._trail(far, column, at).load(I64), size)
        _prefetch(_word(self._grad_of(near)[0]), fields.keys + 8)
        grad = _word(self._grad_of(next_one)[0])
        _prefetch(_word(grad, fields.storage), CACHE_LINE)
        _prefetch(_word(grad, fields.owner) + fields.type, 1)

    def _grad_of(self, record: Expr) -> tuple[Expr, Expr]:
        """The handle of its grad, and whether there is one. A plan takes a missing grad to be like its param."""
        handle = _word(record, 8 * spec.OBJECT) + self._fields.impl
        autograd = _word(_word(handle), self._fields.autograd)
        grad = select(autograd == 0, handle, autograd + self._fields.grad)
        has_grad = (autograd != 0) & (_word(grad) != self._fields.no_tensor)
        return select(has_grad, grad, handle), has_grad

    def _record(self, member: Expr) -> Expr:
        return self._given["records"] + member * self._record_bytes

    def _trail(self, record: Expr, column: int, at: int) -> Expr:
        return _field(record, 8 * (spec.TRAILS + column * TRAIL + at))

    def _leave_trail(self, record: Expr, column: int, *addresses: Expr) -> None:
        for at, address in enumerate(addresses):
            self._trail(record, column, at).store(address)

    def _scan_member(self, member: Expr) -> None:
        given, fields, builder, record = self._given, self._fields, self._builder, self._record(member)
        param = _word(record, 8 * spec.OBJECT)
        handle, (grad, has_grad) = self._handle_of(param), self._grad_of(record)
        is_present = select(has_grad | self._recording, self._zero + 1, 0)
        with builder.if_then((is_present != _word(record, 8 * spec.IS_PRESENT)).value, likely=False):
            _field(record, 8 * spec.IS_PRESENT).store(is_present)
            for index in (given["members"] * column + member for column in range(self._columns)):
                self._item("addresses", index).store(self._item("homes", index).load(I64) * is_present)
        with builder.if_then((is_present != 0).value):
            state = self._call(fields.get_hashed_item, given["state"], param, param)  # a tensor's hash is its id
            self._insist(state != 0)
            self._insist(_word(state, fields.type) == id(dict))
            self._leave_trail(record, GRAD, _word(_word(handle), fields.autograd), _word(state, _DICT_KEYS), state)
            digests = [self._scan_written(handle, member, PARAM)]
            for column in self._written[1:]:
                key, key_hash = (self._item(array, self._zero + column).load(I64) for array in ("keys", "key_hashes"))
                tensor = self._call(fields.get_hashed_item, state, key, key_hash)
                self._insist(tensor != 0)
                digests.append(self._scan_written(self._handle_of(tensor), member, column))
            self._hold(record, spec.WRITTEN_DIGEST, _digest([each ^ (each >> 29) for each in digests]))
            with builder.if_then((given["has_dense_grads"] != 0).value):
                self._scan_grad(grad, member)
            self._result.store(self._result.load(I64) + 1)

    def _scan_written(self, handle: Expr, member: Expr, column: int) -> Expr:
        """Its digest, with the words that a lazy clone changes. Those past its rank stay as they are."""
        fields, impl, index = self._fields, _word(handle), self._given["members"] * column + member
        storage = _word(impl, fields.storage)
        self._insist(storage != 0)
        with self._builder.if_then(self._recording.value, likely=False):
            self._insist(_word(impl, fields.rank) <= INLINE_RANK)
            self._item("homes", index).store(self._address(handle, index, self._item("spans", index).load(I64)))
        self._leave_trail(self._record(member), column, handle - fields.impl, impl, storage)
        words = [_word(impl, at) for at in range(fields.rank, fields.offset + 8, 8)]
        words += [_word(storage, at) for at in (fields.data, fields.data + 8, fields.data + 16, fields.capacity)]
        return _digest([*words, _word(impl, fields.kind) & KIND_MASK, _word(impl, fields.keys)])

    def _scan_grad(self, handle: Expr, member: Expr) -> None:
        """It may lie anywhere, but for among what is written."""
        fields, impl, record = self._fields, _word(handle), self._record(member)
        rank, span = _word(impl, fields.rank), _word(record, 8 * spec.GRAD_SPAN)
        self._insist(rank <= INLINE_RANK)
        words = [rank, _word(impl, fields.kind) & KIND_MASK, _word(impl, fields.keys)]
        for first in (fields.sizes, fields.strides):
            words += [select(rank > dim, _word(impl, first + 8 * dim), 0) for dim in range(INLINE_RANK)]
        self._hold(record, spec.GRAD_DIGEST, _digest(words))
        start = self._address(handle, self._given["members"] * GRAD + member, span)
        owner = _word(impl, fields.owner) & -2
        with self._builder.if_then((owner != 0).value):
            self._handle_of(owner)
        low, high = self._gap
        elsewhere = (start < low.load(I64)) | (start + span > high.load(I64))
        with self._builder.if_then((elsewhere & (span != 0) & ~self._recording).value):
            below = last_index(self._given["ranges"], lambda at: self._item("starts", at).load(I64) < start + span)
            low.store(self._item("ends", below).load(I64))
            high.store(self._item("starts", below + 1).load(I64))
            self._insist(low.load(I64) <= start)

    def _address(self, handle: Expr, index: Expr, span: Expr) -> Expr:
        """torch itself gives it, since for a lazy clone that makes the copy."""
        fields, target = self._fields, self._item("addresses", index)
        self._insist(call(self._builder, self._zero.like(fields.get_data_ptr), I32, handle, target) == 0)
        address, storage = target.load(I64), _word(_word(handle), fields.storage)
        data = _word(storage, fields.data)
        self._insist(((data != 0) & (address + span <= data + _word(storage, fields.capacity))) | (span == 0))
        return address

    def _handle_of(self, tensor: Expr) -> Expr:
        """The address of its at::Tensor, which is how torch's C functions take one."""
        kind = _word(tensor, self._fields.type)
        self._insist((kind == id(torch.Tensor)) | (kind == id(torch.nn.Parameter)))
        return tensor + self._fields.impl

    def _hold(self, record: Expr, word: int, value: Expr) -> None:
        with self._builder.if_then(self._recording.value, likely=False):
            _field(record, 8 * word).store(value)
        self._insist(_word(record, 8 * word) == value)

    def _insist(self, condition: Expr) -> None:
        with self._builder.if_then((~condition).value, likely=False):
            self._result.store(self._zero.like(CHANGED))
            self._builder.ret_void()

    def _item(self, array: str, index: Expr) -> Expr:
        return _field(self._given[array], index * 8)

    def _call(self, function: int, *arguments: Expr) -> Expr:
        return call(self._builder, self._zero.like(function), I64, *arguments)


def _field(address: Expr, offset: Term = 0) -> Expr:
    return address.emit("inttoptr", POINTER).at(offset)


def _prefetch(address: Expr, size: int) -> None:
    for offset in (*range(0, size - 1, CACHE_LINE), size - 1):
        prefetch_line(_field(address, offset))


def _word(address: Expr, offset: int = 0) -> Expr:
    return _field(address, offset).load(I64)
