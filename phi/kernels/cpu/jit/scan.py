"""Compare an optimizer's tensors with a record of them, and gather their addresses. See `cpu/scan_spec.py`.

From Python this takes several calls for each tensor, and longer than a GPU takes to step it.
"""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from phi.core.memory.tensor_fields import INLINE_RANK, KIND_MASK, TensorFields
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
    last_index,
    prefetch_line,
    select,
    stack_memory,
)
from phi.kernels.cpu.jit.kernel import ENTRY, compile_for_host
from phi.kernels.cpu.scan_spec import CHANGED, FIRST_STATE, GRAD, PARAM, RAISE_VERSIONS, RECORD, TRAIL, ScanArguments

# After a backward pass none of these objects is in cache, and waiting for each in turn takes most of the time.
_MEMBERS_AHEAD = 6, 3, 1
_RECORDS_AHEAD = 12  # members
_WORDS_IN_A_LINE = CACHE_LINE // 8
_DICT_KEYS = 32  # where a dict points to its entries, which only steers a prefetch


@functools.cache
def compile_scan(fields: TensorFields) -> Callable[[Any], None]:
    """It keeps the GIL, so no object can go away under it."""

    def scan_module(_: object) -> ir.Module:
        module = ir.Module()
        _Scan(define(module, ENTRY), fields).emit()
        return module

    return compile_for_host(scan_module, BASELINE, ctypes.PYFUNCTYPE(None))


def _multiplier(index: int) -> int:
    """Odd, so that a change of one field always changes a digest."""
    return int.from_bytes(hashlib.sha256(bytes([index])).digest()[:8], signed=True) | 1


class _Scan:
    def __init__(self, block: Expr, fields: TensorFields) -> None:
        self._builder, self._fields = block.builder, fields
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
            with counting(self._zero, given["members"] * given["columns"]) as index:
                counter = self._item("counters", index).load(I64)
                with builder.if_then((counter != 0).value):
                    builder.atomic_rmw("add", _field(counter, self._fields.version).value, I32(1), "monotonic")
            builder.ret_void()
        self._result.store(self._zero)
        with counting(self._zero, given["members"]) as member:
            self._prefetch_records(member + _RECORDS_AHEAD)
            self._prefetch_ahead_of(member)
            self._scan_member(member)
        builder.ret_void()

    def _prefetch_records(self, member: Expr) -> None:
        """They are too many and too short for the processor's own prefetcher. The columns take turns."""
        given = self._given
        with (
            counting(self._zero, given["columns"]) as column,
            self._builder.if_then(((member + column) & (_WORDS_IN_A_LINE - 1) == 0).value),
        ):
            for array in ("digests", "homes", "spans", "addresses", "counters"):
                prefetch_line(self._item(array, column * given["members"] + member))
        for line in range(2):
            prefetch_line(self._trail(member, 0, line * _WORDS_IN_A_LINE))

    def _prefetch_ahead_of(self, member: Expr) -> None:
        """All but the grads are where they were last time. Those are followed in stages."""
        given, fields = self._given, self._fields
        far, near, next_member = (
            (member + members).intrinsic("smin", given["members"] - 1) for members in _MEMBERS_AHEAD
        )
        with counting(self._zero, given["columns"]) as column:
            first, second, third = (self._trail(far, column, at).load(I64) for at in range(TRAIL))
            _prefetch(first, fields.grad + 8)
            _prefetch(second, fields.keys + 8)
            _prefetch(third, CACHE_LINE)
        _prefetch(_word(self._grad_of(near)[0]), fields.keys + 8)
        grad = _word(self._grad_of(next_member)[0])
        _prefetch(_word(grad, fields.storage), CACHE_LINE)
        _prefetch(_word(grad, fields.owner) + fields.type, 1)

    def _grad_of(self, member: Expr) -> tuple[Expr, Expr]:
        """The handle of its grad, and whether there is one. A plan takes a missing grad to be like its param."""
        handle = self._item("params", member).load(I64) + self._fields.impl
        autograd = _word(_word(handle), self._fields.autograd)
        grad = select(autograd == 0, handle, autograd + self._fields.grad)
        has_grad = (autograd != 0) & (_word(grad) != self._fields.no_tensor)
        return select(has_grad, grad, handle), has_grad

    def _trail(self, member: Expr, column: Term, at: int) -> Expr:
        return self._item("trails", (member * self._given["columns"] + column) * TRAIL + at)

    def _leave_trail(self, member: Expr, column: Term, *addresses: Expr) -> None:
        for at, address in enumerate(addresses):
            self._trail(member, column, at).store(address)

    def _scan_member(self, member: Expr) -> None:
        given, fields, builder = self._given, self._fields, self._builder
        param = self._item("params", member).load(I64)
        handle, (grad, has_grad) = self._handle_of(param), self._grad_of(member)
        with counting(self._zero, given["columns"]) as column:
            for array in ("addresses", "counters"):
                self._item(array, column * given["members"] + member).store(self._zero)
        with builder.if_then((has_grad | self._recording).value):
            self._scan_written(handle, member, PARAM)
            self._scan_grad(grad, member)
            state = self._call(fields.get_hashed_item, given["state"], param, param)  # a tensor's hash is its id
            self._insist(state != 0)
            self._insist(_word(state, fields.type) == id(dict))
            self._leave_trail(member, GRAD, _word(_word(handle), fields.autograd), _word(state, _DICT_KEYS), state)
            with counting(self._zero + FIRST_STATE, given["columns"]) as column:
                key, key_hash = (self._item(array, column).load(I64) for array in ("keys", "key_hashes"))
                tensor = self._call(fields.get_hashed_item, state, key, key_hash)
                self._insist(tensor != 0)
                self._scan_written(self._handle_of(tensor), member, column)
            self._result.store(self._result.load(I64) + 1)

    def _scan_written(self, handle: Expr, member: Expr, column: Term) -> None:
        fields, impl, index = self._fields, _word(handle), self._given["members"] * column + member
        self._hold("homes", index, self._address(handle, index))
        self._item("counters", index).store(_word(impl, fields.counter))
        self._leave_trail(member, column, handle - fields.impl, impl, _word(impl, fields.storage))

    def _scan_grad(self, handle: Expr, member: Expr) -> None:
        """It may lie anywhere, but for among what is written."""
        index = self._given["members"] * GRAD + member
        start, span = self._address(handle, index), self._item("spans", index).load(I64)
        owner = _word(_word(handle), self._fields.owner) & -2
        with self._builder.if_then((owner != 0).value):
            self._handle_of(owner)
        low, high = self._gap
        elsewhere = (start < low.load(I64)) | (start + span > high.load(I64))
        with self._builder.if_then((elsewhere & (span != 0) & ~self._recording).value):
            below = last_index(self._given["ranges"], lambda at: self._item("starts", at).load(I64) < start + span)
            low.store(self._item("ends", below).load(I64))
            high.store(self._item("starts", below + 1).load(I64))
            self._insist(low.load(I64) <= start)

    def _address(self, handle: Expr, index: Expr) -> Expr:
        """torch itself gives it, since for a lazy clone that makes the copy."""
        self._hold("digests", index, self._digest(_word(handle)))
        target = self._item("addresses", index)
        self._insist(call(self._builder, self._zero.like(self._fields.get_data_ptr), I32, handle, target) == 0)
        address, span, fields = target.load(I64), self._item("spans", index).load(I64), self._fields
        storage = _word(_word(handle), fields.storage)
        data = _word(storage, fields.data)
        fits = (data != 0) & (address + span <= data + _word(storage, fields.capacity))
        self._insist(fits | (span == 0) | self._recording)
        return address

    def _digest(self, impl: Expr) -> Expr:
        fields = self._fields
        rank = _word(impl, fields.rank)
        self._insist(rank <= INLINE_RANK)
        words = [rank, _word(impl, fields.kind) & KIND_MASK, _word(impl, fields.keys)]
        for start in (fields.sizes, fields.strides):
            words += [select(rank > dim, _word(impl, start + 8 * dim), 0) for dim in range(INLINE_RANK)]
        return sum((word * _multiplier(index) for index, word in enumerate(words)), self._zero)

    def _handle_of(self, tensor: Expr) -> Expr:
        """The address of its at::Tensor, which is how torch's C functions take one."""
        kind = _word(tensor, self._fields.type)
        self._insist((kind == id(torch.Tensor)) | (kind == id(torch.nn.Parameter)))
        return tensor + self._fields.impl

    def _hold(self, array: str, index: Expr, value: Expr) -> None:
        with self._builder.if_then(self._recording.value):
            self._item(array, index).store(value)
        self._insist(self._item(array, index).load(I64) == value)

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
