"""Read a user's function over rows: how its tensors line up, and the results that it gives."""

import functools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from phi.compiler.graph import Graph
from phi.compiler.rows import COLUMN, LONGEST_ROW, ROW_VALUES, Role, is_row_value, reductions_so_far, row_value_name
from phi.compiler.tracing import current_tracer
from phi.compiler.value import PRIMITIVES
from phi.core.dtype import DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import NumberMeta, TensorMeta
from phi.core.strides import Dims, broadcast_strides, memory_order, packed
from phi.functor import Functor
from phi.functor.rows import ORDER_MARK
from phi.kernels.define.inference import broadcast
from phi.kernels.define.scalar_function import ScalarFunction, result_type
from phi.registry.define.key import promoted_dtype
from phi.registry.define.prepared import Binding
from phi.registry.define.schema import alternatives

_ANNOTATIONS = {"PerRow": Role.PER_ROW, "Prefix": Role.PREFIX, "Draws": Role.DRAWS}


class RowFunction(ScalarFunction):
    """Its functor also gives each of its reductions, as a row value."""

    gradient: Functor | None = None  # the derived one

    @property
    def may_run_in_place(self) -> bool:
        firsts = [
            graph.instructions[at] for graph in self.probes for name, at in graph.outputs if name == self.outputs[0]
        ]
        swaps = any(graph.nodes_of("swap") for graph in self.probes)
        return self.roles[self.inputs[0]] is Role.ELEMENTS and all(node.per_element for node in firsts) and not swaps

    @property
    def labels(self) -> set[str]:
        """The inputs that it compares with the column."""
        found = set[str]()
        for nodes in (graph.instructions for graph in self.probes):
            for node in (each for each in nodes if PRIMITIVES[each.operation].is_condition):
                sides = [
                    nodes[nodes[at].operands[0] if nodes[at].operation == "cast" else at].text for at in node.operands
                ]
                found.update(sides if COLUMN in sides else ())
        return found.intersection(self.inputs)

    def infer(self, arguments: dict[str, Any], is_served: Callable[[DataType], bool]) -> dict[str, TensorMeta]:
        metas = {name: arguments[name] for name in self.inputs if arguments[name] is not None}
        dims, deciding = self._dims(metas), [metas[name] for name in self.key if name in metas]
        dtype, place = promoted_dtype(deciding), next(meta.place for meta in deciding if meta.dims)
        order = self._order(dims, metas, arguments)
        if not is_served(dtype):
            return dict.fromkeys(self.outputs, TensorMeta(dims, dtype, place))

        graph, results = self.trace(self.functor, arguments, dtype, self._stretched(dims, metas)), {}
        for name, at in graph.outputs:
            if (node := graph.instructions[at]).per_element:
                results[name] = TensorMeta(dims, result_type(node, dtype), place, packed(dims, order))
            else:
                results[name] = TensorMeta(dims[:-1], result_type(node, dtype.compute_type), place)
        if count := sum(map(is_row_value, results)):
            strides = packed((*dims[:-1], count), [len(dims) - 1, *(x for x in order if x != len(dims) - 1)])
            results[ROW_VALUES] = TensorMeta((*dims[:-1], count), dtype.compute_type, place, strides)
        return results

    def view(self, binding: Binding) -> Binding:
        metas = {name: slot.meta for name in self.inputs if (slot := binding.inputs.get(name))}
        return replace(binding, lead=TensorMeta(self._dims(metas), binding.lead.dtype, binding.lead.place))

    def twins(self, arguments: Mapping[str, Any]) -> dict[str, str]:
        """The inputs whose gradient is that of an earlier one, as for the two terms of a sum. It is written once."""
        tensors = {name: meta for name in self.inputs if (meta := arguments[name]) and not isinstance(meta, NumberMeta)}
        kinds = {
            name: (self.roles[name], meta.dtype, meta.place, len(meta.dims), meta.dims)
            for name, meta in tensors.items()
        }
        pairs = [(a, b) for at, a in enumerate(tensors) for b in list(tensors)[:at] if kinds[a] == kinds[b]]
        if not pairs or self.gradient is None:
            return {}
        nodes = dict(self._gradient_graph(self.gradient, arguments).outputs)
        return {a: b for a, b in reversed(pairs) if nodes.get(f"d{a}", a) == nodes.get(f"d{b}")}

    def unread_by(self, gradients: Collection[str], arguments: Mapping[str, Any]) -> set[str]:
        """Its gradient may have no use for an input, as that of a rotation has none for what was turned."""
        if self.gradient is None:
            return set()
        read = self._gradient_graph(self.gradient, arguments).only(gradients).inputs
        return {name for name in self.inputs if name not in read and self.roles[name] is Role.ELEMENTS}

    def _gradient_graph(self, gradient: Functor, arguments: Mapping[str, Any]) -> Graph:
        results = self.infer(dict(arguments), lambda _: True)
        given = {prefix + name: results.get(name) for name in self.outputs for prefix in ("", "d")}
        dtype = promoted_dtype([arguments[name] for name in self.key if arguments[name]])
        return self.trace(gradient, {**arguments, **given}, dtype)

    def _dims(self, metas: Mapping[str, TensorMeta]) -> Dims:
        """Of the whole call."""
        shapes, shown = {}, {}
        for name, meta in metas.items():
            role, shown[name] = self.roles[name], str(meta.dims)
            if role is Role.ELEMENTS:
                shapes[name] = meta.dims
            elif role is Role.PER_ROW:
                shapes[name], shown[name] = (*meta.dims, 1), f"{meta.dims}, one for each row,"
            elif role is Role.PREFIX:
                shapes[name] = (*meta.dims[:-1], 1)
            elif (meta.dims, meta.dtype) != ((2,), DataType.INT64):
                raise InvalidArgumentError(
                    f"{name} is {meta.dtype} {meta.dims}; expected a seed and an offset in int64"
                )
            if meta.dtype.is_complex:
                raise InvalidArgumentError(f"{name} is {meta.dtype}; a function over rows takes real numbers")
        if not any(meta.dims for name, meta in metas.items() if self.roles[name] is Role.ELEMENTS):
            raise InvalidArgumentError(f"{self.key[0]} has no dimensions, and so no row")
        dims = broadcast(shapes, shown)
        if not isinstance(dims[-1], torch.SymInt) and dims[-1] > LONGEST_ROW:
            raise InvalidArgumentError(f"its rows have {dims[-1]:,} elements; the most is {LONGEST_ROW:,}")
        for name, meta in metas.items():
            if self.roles[name] is Role.PREFIX and (not meta.dims or meta.dims[-1] > dims[-1]):
                raise InvalidArgumentError(f"{name} has dims {meta.dims}; expected a last one of at most {dims[-1]}")
        return dims

    def _stretched(self, dims: Dims, metas: Mapping[str, TensorMeta]) -> list[str]:
        tensors = (name for name, x in metas.items() if self.roles[name] is Role.ELEMENTS and type(x) is TensorMeta)
        return [name for name in tensors if metas[name].dims[-1:] in ((), (1,)) and dims[-1] != 1]

    def _order(self, dims: Dims, metas: Mapping[str, TensorMeta], arguments: Mapping[str, Any]) -> list[int]:
        """The results' axes, fastest first."""
        for name, annotation in self.annotations.items():
            if (given := arguments.get(name)) is not None and ORDER_MARK in alternatives(annotation)[1]:
                if sorted(given) != list(range(len(dims))):
                    raise InvalidArgumentError(f"{name} is {given}; expected an order of {len(dims)} dimensions")
                return list(reversed(given))
        shaped = (meta for name, meta in metas.items() if self.roles[name] is Role.ELEMENTS)
        return memory_order(dims, [broadcast_strides(meta.dims, meta.strides, dims) for meta in shaped])

    def _check_roles(self) -> None:
        if not any(role is Role.ELEMENTS and name not in self.optional for name, role in self.roles.items()):
            raise InvalidArgumentError("it needs an input that is neither optional nor annotated, to give the rows")
        if ROW_VALUES in self.signature.parameters:
            raise InvalidArgumentError(f"the name {ROW_VALUES} is phi's own; rename that parameter")

    def _functor(self, outputs: tuple[str, ...] | None) -> Functor:
        own = self._body(outputs)

        @functools.wraps(own)
        def body(**arguments: Any) -> dict[str, Any]:
            results, tracer = dict(own(**arguments)), current_tracer.get()
            assert tracer is not None
            return results | {row_value_name(at): value for at, value in enumerate(reductions_so_far(tracer))}

        functor = Functor(body)
        functor.roles = {**dict.fromkeys(outputs or (), Role.RESULT), **self.roles, ROW_VALUES: Role.SAVED}
        return functor

    def _role_named(self, annotation: str) -> Role:
        return next(
            (_ANNOTATIONS[word] for word in re.findall(r"\w+", annotation) if word in _ANNOTATIONS), Role.ELEMENTS
        )
