"""Run a call on the kernel that is made of torch's own ops. Its derivatives are still the op's gradient ops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import torch

from phi.core.errors import InvalidArgumentError, PhiError
from phi.core.flags import EMULATE_GPU, current_flags
from phi.core.place import Backend
from phi.core.torch_internals import func_transform_is_on, tensors_are_faked
from phi.interop.autograd import Bridge, run_with_outputs, unasked_outputs
from phi.interop.inductor import kept_out_of_cats
from phi.interop.planning import DEPENDS_ON_DATA, planned_without_data
from phi.interop.torch_internals import is_compiling_here, is_functionalized, is_in_backward_pass
from phi.registry.execute.copying import run_copies
from phi.registry.execute.diagnostics import no_kernel_error
from phi.registry.execute.executor import Bridges, results_of
from phi.registry.execute.guards import check_numbers, with_tangent
from phi.registry.execute.invocation import binding_of
from phi.registry.observe.observer import Observer
from phi.registry.plan.call import Call
from phi.registry.plan.form import CallForm
from phi.registry.plan.planner import make_plan
from phi.registry.plan.route import Plan

BEING_FUSED = "the compiler can fuse it with its neighbours"


def is_worth_fusing(call: Call, plan: Plan) -> bool:
    """Whether `torch.compile` should get the math itself, and not a call of the kernel that was generated from it.

    As a node of its own, a SwiGLU made a compiled MLP's step up to a third slower on an H200.
    """
    kernel, flags = plan.kernel, current_flags()
    assert kernel is not None
    if not is_compiling_here() or kernel.backend is not Backend.GPU or kernel.may_draw or call.inplace:
        return False
    if flags.check_nan_inf or flags.use_accuracy_compatible_kernel or EMULATE_GPU:
        return False
    twin = make_plan(replace(call, opaque=BEING_FUSED), flags).kernel
    return twin is not None and twin.source == kernel.source and twin.fuses


def run_in_torch_ops(form: CallForm, values: tuple[Any, ...], opaque: str) -> Any:
    numbers, tensors = form.numbers(values), form.tensors(values)
    _, call, plan, unknown = planned_without_data(form, values, opaque)
    if unknown:
        raise InvalidArgumentError(f"{form.name}: {opaque}, and {DEPENDS_ON_DATA}")
    if plan.kernel is None:
        raise no_kernel_error(form.name, plan)
    check_numbers(form, plan.key.dtype, numbers)
    job = _Job(form, call, plan, numbers)
    is_transformed = func_transform_is_on() or with_tangent(tensors) is not None
    bridge = None if is_transformed else job.bridges.of(tensors)
    if is_transformed and (call.inplace or is_functionalized() or torch.compiler.is_exporting()):
        outputs = job.compute(tensors)  # and torch differentiates the ops themselves
    elif is_transformed:
        if unasked := unasked_outputs(call):
            return run_with_outputs(form, values, call.wanted, unasked)
        outputs = _transformable(form.op.name).apply(job, *tensors)
    elif bridge is not None and bridge.unasked:
        return bridge.run_with_unasked(values)
    else:
        with torch.no_grad():
            outputs = job.compute(tensors)
            if opaque == BEING_FUSED and len(outputs) > 1 and is_in_backward_pass():
                outputs = kept_out_of_cats(outputs)
        outputs = outputs if bridge is None else bridge.record_outputs(outputs, numbers, tensors)
    return results_of(form, plan, values, dict(zip(plan.route.results.values(), outputs, strict=True)))


class _Job:
    """One call. torch.func passes it on as it is, where it would look into a tuple."""

    def __init__(self, form: CallForm, call: Call, plan: Plan, numbers: tuple[Any, ...]) -> None:
        self.form, self.call, self.plan, self.numbers = form, call, plan, numbers
        self.bridges = Bridges(form, call, plan)

    def compute(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        plan = self.plan
        assert plan.kernel is not None
        launch = plan.kernel.function(binding_of(self.form, self.call, plan))
        everything: list[Any] = [*tensors, *[None] * (len(plan.route.metas) - len(tensors))]
        if tensors_are_faked():
            launch(everything, (), self.numbers)
        else:
            Observer(plan, False, run_copies).run(launch, everything, (), self.numbers)
        return tuple(everything[at] for at in plan.route.results.values())

    def widest_bridge(self, tensors: Sequence[torch.Tensor]) -> Bridge | None:
        """For every input that can have a gradient. A transform does not show which ones will need it."""
        needs = []
        for at, tensor in enumerate(tensors):
            needs.append(tensor.is_floating_point() or tensor.is_complex())
            try:
                needs[at] = needs[at] and bool(self.bridges[tuple(each == at for each in range(len(tensors)))])
            except PhiError:
                needs[at] = False
        return self.bridges[tuple(needs)] if any(needs) else None


class _Transformable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(job: _Job, *tensors: torch.Tensor) -> Any:
        outputs = job.compute(tensors)
        if len(tensors) == 1:
            return outputs
        # vmap would sum a batched derivative of an unbatched result. So each is batched wherever any input is.
        true = reduce(torch.logical_and, (tensor.new_ones((), dtype=torch.bool) for tensor in tensors))
        return tuple(torch.where(true, x, x) if x.is_floating_point() or x.is_complex() else x for x in outputs)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], outputs: tuple[torch.Tensor, ...]) -> None:
        job, *tensors = inputs
        context.job, context.bridge = job, job.widest_bridge(tensors)
        context.results = [(output.shape, output.dtype, output.device) for output in outputs]
        context.set_materialize_grads(False)
        if context.bridge is not None:
            saved, context.noted = context.bridge.kept((*tensors, *outputs), keeps_leaves=False)
            context.save_for_backward(*saved)
            context.save_for_forward(*saved)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        job = context.job
        wanted = job.bridges[tuple(context.needs_input_grad[1:])]  # or it raises
        return context.bridge.pull(context.saved_tensors, context.noted, job.numbers, gradients, wanted)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> Any:
        job = context.job
        job.bridges[tuple(tangent is not None for tangent in tangents)]  # or it raises
        return context.bridge.push(context.saved_tensors, context.noted, job.numbers, tangents, context.results)


@lru_cache(maxsize=1024)
def _transformable(op: str) -> Any:
    return type(f"phi_{op}", (_Transformable,), {})
