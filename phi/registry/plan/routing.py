"""Work out the buffers and copies that bring a call's tensors to its kernel and back."""

from collections.abc import Sequence

import numpy as np
import torch

from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError, item_name
from phi.core.layout import Layout, strides_in
from phi.core.memory.selected_rows import RowsMeta
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.place import HOST, Backend, Place
from phi.core.strides import Dims, packed_like, same_walk
from phi.core.support.distinct import distinct_members
from phi.registry.define.kernel import Arg, Kernel
from phi.registry.define.op import UNCHANGED, Inferred
from phi.registry.define.prepared import prepared
from phi.registry.plan.advice import Advisor, Change
from phi.registry.plan.call import Call, Operand
from phi.registry.plan.route import Copy, Route, Transform, TransformKind

NO_OVERRIDE = Arg()
_LARGEST_INT64 = 2**63 - 1


class Router:
    """Builds a `Route`: every input first, and then every output.

    An item of a list that needs a buffer takes a single tensor's way, under a name like "x[3]".
    """

    def __init__(self, call: Call, kernel: Kernel, place: Place, gpu: Place, advisor: Advisor) -> None:
        self._call = call
        self._layout = kernel.layout
        self._reads_signs = kernel.reads_signs
        self._aliases = kernel.aliases(call.metas, call.wanted)
        self._place = place
        self._gpu = gpu
        self._advisor = advisor
        tensors = {name: each for name, each in call.operands.items() if not isinstance(each.meta, NumberMeta)}
        self._operands = dict(call.operands)
        self._given = {name: position for position, name in enumerate(tensors)}
        self._viewable = dict(self._given)  # each input's first form that torch can address
        # A user's kernel may still read what its op `ignores`. A functor's loads only what its outputs need.
        unread = call.op.unread_for(call.wanted) if isinstance(kernel.function, prepared) else call.op.meta_only
        unread -= set(call.op.inplace.values())
        self.route = Route(metas=[operand.meta for operand in tensors.values()], unread=unread)
        self._ranges: dict[str, range] = {}
        for name in call.lists:
            start = len(self.route.metas)
            self.route.metas += call.metas[name]
            self._ranges[name] = range(start, len(self.route.metas))

    def add_input(self, name: str, override: Arg) -> None:
        untouched = name in self.route.unread
        if name in self._given:
            self.route.inputs[name] = self._given[name] if untouched else self._read(name, override)
        elif name in self._ranges:
            items, positions = self._call.lists[name], list(self._ranges[name])
            groups = () if untouched else distinct_members(items)
            for index in sorted(
                at for group in groups if self._needs_buffer(items[group[0]], override) for at in group
            ):
                positions[index] = self._read(self._named(name, index), override)
            self.route.lists.inputs[name] = positions

    def add_output(self, name: str, inferred: Inferred, override: Arg) -> None:
        call = self._call
        partner = call.op.inplace.get(name, "")
        overwrites = call.inplace and partner in call.lists
        if inferred is UNCHANGED and partner in call.lists and not overwrites:
            inferred = call.metas[partner]
        if overwrites and inferred is not None:
            self.route.returned_inputs[name] = partner
            if inferred is not UNCHANGED:
                self._add_list_in_place(name, partner, inferred, override)
        elif isinstance(inferred, list):
            if call.inplace and partner in call.operands:
                raise InvalidArgumentError(f"{partner} is written in place, but {name} is a list")
            self._add_new_list(name, call.metas[partner] if partner in call.lists else (), inferred, override)
        else:
            self._add_single_output(name, inferred, override)

    def _add_single_output(self, name: str, inferred: Inferred, override: Arg) -> None:
        call, route = self._call, self.route
        partner = call.op.inplace.get(name, "")
        overwrites = call.inplace and partner in call.operands
        if inferred is UNCHANGED:
            if overwrites:
                route.returned_inputs[name] = partner
                return
            inferred = call.metas[partner]
        if inferred is None:
            return
        assert isinstance(inferred, TensorMeta)
        if overwrites:
            self._check_target(name, partner, inferred, override)
            route.outputs[name] = self._overwrite(partner, route.inputs[partner], override)
            route.targets[partner] = self._given[partner]
            route.returned_inputs[name] = partner
        else:
            replaced = call.operands[partner].meta if partner in call.operands else None
            route.outputs[name], route.results[name] = self._new_output(name, replaced, inferred, override)

    def _add_new_list(self, name: str, replaced: Sequence[TensorMeta], metas: list[TensorMeta], override: Arg) -> None:
        pairs = [
            self._new_output(item_name(name, index), replaced[index] if index < len(replaced) else None, meta, override)
            for index, meta in enumerate(metas)
        ]
        self.route.lists.outputs[name] = [written for written, _ in pairs]
        self.route.lists.results[name] = [returned for _, returned in pairs]

    def _add_list_in_place(self, name: str, partner: str, metas: Inferred, override: Arg) -> None:
        items, lists = self._call.lists[partner], self.route.lists
        if not isinstance(metas, list) or len(metas) != len(items):
            raise InvalidArgumentError(f"{partner} is written in place, but {name} is no list of its length")
        positions = list(self._ranges[partner])
        staged: list[int] = []
        for group in distinct_members(items, metas):
            first = group[0]
            self._check_target(item_name(name, first), self._named(partner, first), metas[first], override)
            staged += group if self._needs_buffer(items[first], override) else ()
        for index in sorted(staged):
            positions[index] = self._overwrite(self._named(partner, index), lists.inputs[partner][index], override)
        lists.outputs[name] = positions
        lists.targets[partner] = self._ranges[partner]

    def _needs_buffer(self, operand: Operand, override: Arg) -> bool:
        dtype, place = override.dtype_for(operand.meta.dtype), self._place_for(override, operand.meta.place)
        return bool(operand.foreign or self._changes(operand, dtype, place))

    def _named(self, name: str, index: int) -> str:
        label = item_name(name, index)
        self._operands[label] = self._call.lists[name][index]
        self._given[label] = self._ranges[name][index]
        self._viewable.setdefault(label, self._given[label])
        return label

    def _read(self, name: str, override: Arg) -> int:
        """The position at which the kernel finds an input."""
        operand, position = self._operands[name], self._given[name]
        meta = operand.meta
        if isinstance(meta, RowsMeta):
            if meta.place != self._place:
                raise InvalidArgumentError(
                    f"{name} is sparse and on {meta.place}, but its kernel runs on {self._place}"
                )
            return position
        if operand.foreign:
            position = self._copy_in(name, [self._advisor.foreign(operand)], position, meta)
            self._viewable[name] = position
        elif self._reads_signs:
            self.route.signs[position] = operand.signs
        dtype, place = override.dtype_for(meta.dtype), self._place_for(override, meta.place)
        if changes := self._changes(operand, dtype, place):
            wanted = self._buffer_meta(meta, dtype, place)
            position = self._copy_in(name, changes, position, wanted)
        return position

    def _new_output(
        self, name: str, partner: TensorMeta | None, inferred: TensorMeta, override: Arg
    ) -> tuple[int, int]:
        """The positions of what the kernel writes, and of what the caller gets."""
        dtype = override.dtype_for(inferred.dtype)
        meta = self._buffer_meta(inferred, dtype, self._place_for(override, inferred.place))
        position = self._alias(name, meta) or self._new_buffer(meta)
        home = meta.place
        if self._call.result_kind is np.ndarray:
            if not dtype.has_numpy_dtype:
                raise InvalidArgumentError(f"{name} is {dtype}, which NumPy lacks; make the first input a torch tensor")
            home = HOST
        elif self._advisor.fallback and not (partner is not None and partner.place == inferred.place == HOST):
            home = self._gpu
        if home == meta.place:
            return position, position
        moved = self._new_buffer(TensorMeta(meta.dims, dtype, home, meta.strides))
        self._copy_out(name, TransformKind.BACKEND, [self._advisor.result(meta.place, home)], position, moved)
        return position, moved

    def _alias(self, name: str, meta: TensorMeta) -> int | None:
        """The position of the output as a view of an input, if the kernel offers that and the input fits."""
        route = self.route
        source = route.inputs.get(self._aliases.get(name, ""))
        if source is None or (route.metas[source].dims, route.metas[source].dtype) != (meta.dims, meta.dtype):
            return None
        if self._call.result_kind is np.ndarray and any(route.signs.get(source, ())):  # NumPy has no lazy signs
            return None
        position = self._new_buffer(route.metas[source])
        route.aliases[position] = source
        return position

    def _overwrite(self, name: str, staged: int, override: Arg) -> int:
        """The position at which the kernel writes an input that it reads at `staged`."""
        route, operand = self.route, self._operands[name]
        position = viewable = self._viewable[name]
        dtype, place = operand.meta.dtype, self._place_for(override, operand.meta.place)
        if changes := self._changes(operand, dtype, place):
            wanted = self._buffer_meta(operand.meta, dtype, place)
            position = staged if staged != viewable and route.metas[staged] == wanted else self._new_buffer(wanted)
            self._copy_out(name, TransformKind.WRITE_BACK, changes, position, viewable)
        if operand.foreign:
            self._copy_out(
                name, TransformKind.WRITE_BACK, [self._advisor.foreign(operand)], viewable, self._given[name]
            )
        return position

    def _check_target(self, name: str, partner: str, inferred: TensorMeta, override: Arg) -> None:
        operand = self._operands[partner]
        meta, dims, dtype = operand.meta, inferred.dims, override.dtype_for(inferred.dtype)
        if isinstance(meta, NumberMeta):
            problem = "is a Python number; pass a tensor"
        elif not operand.writable:
            problem = "is read-only"
        elif meta.dims != dims:
            problem = f"has dims {meta.dims}, where {name} has {dims}"
        elif meta.dtype is not dtype:
            problem = f"is {meta.dtype}, where {name} is {dtype}"
        elif operand.footprint.overlaps_itself():
            problem = "overlaps itself: several of its elements share memory, as after expand()"
        else:
            return
        raise InvalidArgumentError(f"{partner} is written in place, but {problem}")

    def _place_for(self, override: Arg, own: Place) -> Place:
        if override.backend is None:
            return self._place
        return {Backend.CPU: HOST, Backend.GPU: self._gpu}.get(override.backend, own)

    def _strides_for(self, meta: TensorMeta) -> Dims:
        if self._layout is Layout.STRIDED:
            return packed_like(meta.dims, meta.strides)
        return strides_in(self._layout, meta.dims)

    def _buffer_meta(self, like: TensorMeta, dtype: DataType, place: Place) -> TensorMeta:
        return TensorMeta(like.dims, dtype, place, self._strides_for(like))

    def _changes(self, operand: Operand, dtype: DataType, place: Place) -> list[Change]:
        """What stands between a tensor that torch can address and the kernel, the costliest first."""
        meta, changes = operand.meta, []
        if meta.place != place:
            changes.append(self._advisor.place(meta.place, place))
        if meta.dtype is not dtype:
            changes.append(self._advisor.dtype(meta.dtype, dtype))
        if any(operand.signs) and not self._reads_signs:
            changes.append(self._advisor.signs(operand))
        elif self._layout is not Layout.STRIDED and not same_walk(meta.dims, meta.strides, self._strides_for(meta)):
            changes.append(self._advisor.strides(meta, self._strides_for(meta)))
        return changes

    def _new_buffer(self, meta: TensorMeta) -> int:
        # Under torch.export a comparison would put a bound on a size that the user has left open.
        if any(not isinstance(each, torch.SymInt) and each > _LARGEST_INT64 for each in (meta.nbytes, *meta.strides)):
            raise InvalidArgumentError(f"a {meta.dtype} tensor of dims {meta.dims} would span 2^63 bytes or more")
        self.route.metas.append(meta)
        return len(self.route.metas) - 1

    def _copy_in(self, name: str, changes: list[Change], source: int, meta: TensorMeta) -> int:
        target = self._new_buffer(meta)
        self.route.before.append(self._copy(name, changes[0].kind, changes, source, target))
        return target

    def _copy_out(self, name: str, kind: TransformKind, changes: list[Change], source: int, target: int) -> None:
        self.route.after.append(self._copy(name, kind, changes, source, target))

    def _copy(self, name: str, kind: TransformKind, changes: list[Change], source: int, target: int) -> Copy:
        reason, advice = "; ".join(each.reason for each in changes), "; and ".join(each.advice for each in changes)
        metas = self.route.metas
        return Copy(Transform(name, kind, reason, metas[source], metas[target], advice), source, target)
