"""`phi.explain`: the plan of a call, without running it."""

from dataclasses import fields
from typing import Any

from phi.core.errors import naming
from phi.core.flags import current_flags
from phi.core.torch_internals import graph_break
from phi.debug.reports.plan_text import plan_text
from phi.debug.text import Printable
from phi.interop.diverting import way_of
from phi.interop.planning import planned_without_data
from phi.registry import pickling  # noqa: F401  (for a plan's kernels)
from phi.registry.execute.guards import check_numbers
from phi.registry.plan.call import describe
from phi.registry.plan.form import CallForm
from phi.registry.plan.planner import make_plan
from phi.registry.plan.route import Plan


class Explanation(Printable, Plan):
    """A plan that can be printed, shown in a notebook and written as JSON."""

    def text(self) -> str:
        return plan_text(self)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        """The options are pydantic's."""
        from phi.debug.records import PlanRecord  # its models take a while to build

        return PlanRecord.of(self).model_dump(**options)

    def model_dump_json(self, **options: Any) -> str:
        from phi.debug.records import PlanRecord

        return PlanRecord.of(self).model_dump_json(**options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and _contents(self) == _contents(other)


def _contents(plan: Plan) -> dict[str, Any]:
    return {field.name: getattr(plan, field.name) for field in fields(Plan)}


@graph_break
def explain(op: str, /, *args: Any, **kwargs: Any) -> Explanation:
    """The plan that `phi.run` would follow: the kernel, why each other kernel lost, and the copies. Nothing runs.

    A `TensorMeta` may stand for any tensor, so a GPU call can be explained without a GPU.
    """
    values = (*args, *kwargs.values())
    form = CallForm(op, tuple(kwargs), values)
    numbers = form.numbers(values)
    if (way := way_of(form, values)) is not None and (way.opaque or way.is_without_data):
        plan = planned_without_data(form, values, way.opaque).plan
    else:
        with naming(op):
            plan = make_plan(describe(form, values, form.adopt(values, allow_metas=True)), current_flags())
    check_numbers(form, plan.key.dtype, numbers)
    return Explanation(**_contents(plan))
