"""A kernel of a gradient op, given what autograd would give it for a call of the forward op."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch

from phi.core.dtype import FLOAT_TYPES, DataType
from phi.core.errors import InvalidArgumentError
from phi.core.meta import TensorMeta
from phi.core.place import Place
from phi.registry.define.kernel import Kernel
from phi.registry.define.wiring import Wiring
from phi.testing.calls.samples import Arguments, Sample, is_tensor, materialised, meta_of
from phi.testing.checker.cases.case import Case
from phi.testing.checker.gradients.names import GRAD, parts_of
from phi.testing.checker.references import Reference, first_line
from phi.testing.checker.subjects.backward import Backward
from phi.testing.checker.subjects.kernels import KernelSubject
from phi.testing.checker.subjects.subject import Call, Ran, Refused

_UNREAD = 77  # the value of an input that the op says it ignores


class GradientKernel(Backward):
    def __init__(
        self,
        kernel: Kernel,
        place: Place,
        wiring: Wiring,
        forwards: Sequence[KernelSubject],
        reference: Reference | None,
    ) -> None:
        """The first of the `forwards` that takes a call makes the outputs that the gradient op needs."""
        super().__init__(forwards[0], reference)
        self.forwards = forwards
        self.name, self.place, self.dtypes = kernel.name, place, [x for x in kernel.dtypes if x in FLOAT_TYPES]
        self._own, self._wiring, self._op = KernelSubject(kernel, place), wiring, forwards[0].kernel.schema

    def forward_call(self, case: Case) -> Call:
        return _first_taken(each.planned(case) for each in self.forwards)

    def has_gradient(self, name: str) -> bool:
        return name in self._wiring.outgoing

    def differentiable(self, forward: Call, wanted: Sequence[str]) -> dict[str, TensorMeta]:
        metas = ((name, forward.outputs.get(name)) for name in self._wiring.incoming)
        return {name: meta for name, meta in metas if isinstance(meta, TensorMeta) and meta.dtype in FLOAT_TYPES}

    def accepted(self, arguments: Arguments, case: Case) -> Call:
        try:
            return self.prepare(arguments)
        except Exception as error:  # shape inference may refuse in any way
            raise Refused(self._own.refusal(error)) from None

    def prepare(self, arguments: Arguments, inplace: bool = False) -> Call:
        given, _, wanted = parts_of(arguments)
        forward = _first_taken(each.prepare(given) for each in self.forwards)
        if forward.objection:
            return forward
        self._require_a_gradient(given)
        metas = {name: meta for name, meta in forward.outputs.items() if isinstance(meta, TensorMeta)}
        saved = {name: Sample(meta.dims, meta.dtype, strides=meta.strides) for name, meta in metas.items()}
        own = self._own.prepare(self._wired(arguments, saved, metas))
        if not own.objection and (absent := [x for x in wanted if own.outputs[self._wiring.outgoing[x]] is None]):
            raise InvalidArgumentError(f"it gives no gradient of {absent[0]}")
        meanings = self._wiring.kept | {name: output + GRAD for output, name in self._wiring.incoming.items()}
        converted = {meanings[name]: dtype for name, dtype in own.conversions.items() if name in meanings}
        conversions = {**forward.conversions}
        conversions |= {
            x: dtype
            for x, dtype in converted.items()
            if dtype.itemsize < conversions.get(x, DataType.COMPLEX128).itemsize
        }
        dtype = min(forward.dtype, own.dtype, key=lambda each: each.itemsize)
        run = partial(self._run, forward, own, metas)
        return replace(
            own, arguments=arguments, dtype=dtype, outputs=metas, run=run, conversions=conversions, terms=lambda _: 0
        )

    def as_code(self, inplace: bool) -> tuple[str, str]:
        return self._op.name, self.name

    def _require_a_gradient(self, given: Arguments) -> None:
        if self._op.grad_when is not None:
            call = self.forwards[0].pinned(given).call
            if (why := self._op.grad_when(**call.metas, **call.attributes)) is not True:
                raise InvalidArgumentError(why or "the call has no gradient")

    def _wired(self, arguments: Arguments, outputs: Arguments, metas: dict[str, TensorMeta]) -> Arguments:
        """The gradient op's own arguments."""
        wiring, grad_op = self._wiring, self._wiring.gradient.op
        given, upstream, wanted = parts_of(arguments)
        known = {name: spec.default for name, spec in self._op.attributes.items()} | given | outputs
        wired = {name: known[meant] for name, meant in wiring.kept.items() if known.get(meant) is not None}
        asked = tuple(wiring.outgoing[name] for name in wanted)
        for name in grad_op.unread_for(asked):
            if is_tensor(wired.get(name)):
                wired[name] = _filled(meta_of(wired[name], self.place), _UNREAD)
        for output, name in wiring.incoming.items():
            if output in upstream:
                wired[name] = upstream[output]
            elif output in metas and not grad_op.inputs[name].optional:
                wired[name] = _filled(metas[output], 0)
        wired |= {name: known[name] for name in wiring.attributes}
        return wired | ({} if set(asked) == set(grad_op.outputs) else {"outputs": asked})

    def _run(self, forward: Call, own: Call, metas: dict[str, TensorMeta], arguments: Arguments, salt: int) -> Ran:
        given, _, wanted = parts_of(arguments)
        saved: Arguments = {}
        if not metas.keys().isdisjoint(self._wiring.kept.values()):
            try:
                outputs = forward.run(given, salt).outputs
            except Exception as error:
                raise Refused(f"the forward kernel raised {first_line(error)}") from None
            for name in metas.keys() & self._wiring.kept.values():
                meta = metas[name]
                saved[name] = torch.empty_strided(meta.dims, meta.strides, dtype=meta.dtype.torch_dtype)
                saved[name].copy_(outputs[name])
        gradients, faults = own.run(materialised(self._wired(arguments, saved, metas)), salt)
        return Ran({name + GRAD: gradients[self._wiring.outgoing[name]] for name in wanted}, faults)


def _first_taken(calls: Iterable[Call]) -> Call:
    declined = []
    for call in calls:
        if not call.objection:
            return call
        declined.append(call)
    return replace(declined[0], objection=f"no forward kernel takes them: {declined[0].objection}")


def _filled(meta: TensorMeta, value: float) -> Sample:
    return Sample(meta.dims, meta.dtype, value, value, (0,) * len(meta.dims))
