"""Route a call that has lists. An item that needs a buffer takes a single tensor's way, under a name like "x[3]"."""

from collections.abc import Sequence

from phi.core.errors import InvalidArgumentError, item_name
from phi.core.meta import TensorMeta
from phi.core.place import Place
from phi.core.support.distinct import distinct_members
from phi.registry.define.kernel import Arg, Kernel
from phi.registry.define.op import UNCHANGED, Inferred
from phi.registry.plan.advice import Advisor
from phi.registry.plan.call import Call, Operand
from phi.registry.plan.routing import Router


class ListRouter(Router):
    """The lists' items come after the single tensors that were given."""

    def __init__(self, call: Call, kernel: Kernel, place: Place, gpu: Place, advisor: Advisor) -> None:
        super().__init__(call, kernel, place, gpu, advisor)
        self._ranges: dict[str, range] = {}
        for name in call.lists:
            start = len(self.route.metas)
            self.route.metas += call.metas[name]
            self._ranges[name] = range(start, len(self.route.metas))

    def add_input(self, name: str, override: Arg) -> None:
        if name not in self._ranges:
            super().add_input(name, override)
            return
        items, positions = self._call.lists[name], list(self._ranges[name])
        if name not in self.route.unread:
            groups = (group for group in distinct_members(items) if self._needs_buffer(items[group[0]], override))
            for index in sorted(index for group in groups for index in group):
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
            super().add_output(name, inferred, override)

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
        return operand.foreign or bool(self._changes(operand, dtype, place))

    def _named(self, name: str, index: int) -> str:
        label = item_name(name, index)
        self._operands[label] = self._call.lists[name][index]
        self._given[label] = self._ranges[name][index]
        self._viewable.setdefault(label, self._given[label])
        return label
