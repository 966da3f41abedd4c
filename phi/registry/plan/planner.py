"""The one function that turns a call into a plan."""

from phi.core.errors import InvalidArgumentError, item_name
from phi.core.flags import Flags
from phi.core.place import HOST, Backend, Place
from phi.registry.define.kernel import Kernel
from phi.registry.plan.advice import Advisor
from phi.registry.plan.call import Call
from phi.registry.plan.route import Plan
from phi.registry.plan.routing import NO_OVERRIDE, Router
from phi.registry.plan.selection import key_of, select


def make_plan(call: Call, flags: Flags, only: Kernel | None = None) -> Plan:
    """It chooses among all of the op's kernels, unless it is given `only` one."""
    gpu = _gpu_of(call)
    key = key_of(call)
    inferred = call.op.infer(call.metas, call.attributes)
    candidates = select(call, key, {only: only.dtypes} if only else call.definition.kernels, flags)
    inputs = {name: meta for name, meta in call.metas.items() if meta is not None}
    if not candidates or candidates[0].reason is not None:
        return Plan(key, None, candidates, call.inplace, inputs=inputs)

    kernel = candidates[0].kernel
    fallback = key.backend is Backend.GPU and kernel.backend is Backend.CPU
    place = gpu if key.backend is not Backend.CPU and not fallback else HOST
    input_overrides, output_overrides = kernel.overrides(key._replace(backend=place.backend))
    advisor = Advisor(key, candidates, fallback)
    router = Router(call, kernel, place, gpu, advisor)
    for name in call.distinct_metas:
        router.add_input(name, input_overrides.get(name, NO_OVERRIDE))
    for name in call.wanted:
        router.add_output(name, inferred[name], output_overrides.get(name, NO_OVERRIDE))

    route = router.route
    outputs = {
        **dict.fromkeys(call.op.outputs),
        **{name: route.metas[position] for name, position in route.results.items()},
        **{name: [route.metas[at] for at in positions] for name, positions in route.lists.results.items()},
        **{name: call.metas[partner] for name, partner in route.returned_inputs.items()},
    }
    return Plan(
        key,
        kernel,
        candidates,
        call.inplace,
        fallback=fallback,
        transforms=[copy.transform for copy in (*route.before, *route.after)],
        input_overrides=input_overrides,
        output_overrides=output_overrides,
        outputs=outputs,
        place=place,
        route=route,
        inputs=inputs,
    )


def _gpu_of(call: Call) -> Place:
    """The one GPU that the call's tensors are on, or the current one if they are all on the host."""
    first_on: dict[Place, str] = {}
    for name, metas in call.distinct_metas.items():
        if name not in call.op.meta_only or name in call.op.key:
            for meta in metas:
                if meta.place != HOST and meta.place not in first_on:
                    first_on[meta.place] = item_name(name, call.metas[name].index(meta)) if name in call.lists else name
    if len(first_on) > 1:
        spread = " but ".join(f"{name} is on {place}" for place, name in first_on.items())
        raise InvalidArgumentError(f"{spread}; the tensors of a call must be on one GPU")
    return next(iter(first_on)) if first_on else Place("gpu")
