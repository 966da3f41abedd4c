"""A torch op with a schema of its own, in front of a built-in op. Its result is like its first argument."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from phi.interop.library import (
    LIBRARY,
    UNDER_A_TRANSFORM,
    as_promised,
    checked_plan,
    fastest_first,
    given_numbers,
    refuse_tangents,
)
from phi.interop.torch_internals import below_autograd
from phi.registry.define.table import built_in
from phi.registry.execute.executor import Bridges
from phi.registry.plan.cache import cache
from phi.registry.plan.form import form_of
from phi.registry.run import dispatch


def define_schema(
    op: str, schema: str, arguments_of: Callable[..., dict[str, Any]], output: str, echoes: Mapping[str, str]
) -> None:
    """It gives the op's first `output`. `echoes` has later ones that the gradient needs, with the input each equals."""

    def real(*given: Any) -> torch.Tensor:
        result = dispatch(built_in(op), (), arguments_of(*given) | {"outputs": output}, False)
        return as_promised(result[0], fastest_first(torch.empty_like(given[0], device="meta").stride()))

    def with_autograd(keys: Any, *given: Any) -> Any:
        refuse_tangents(op, given)
        with torch.no_grad():
            result = below_autograd(getattr(torch.ops.phi, op).default, keys, *given)
        if not (torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in given)):
            return result
        arguments = arguments_of(*given) | {"outputs": (output, *echoes)}
        values = tuple(arguments.values())
        form = form_of(cache.shelves, built_in(op), arguments, values)
        tensors = form.tensors(values)
        echoed = (arguments[name] for name in echoes.values() if arguments[name] is not None)
        bridge = Bridges(*checked_plan(form, values)[:3]).of(tensors)
        return bridge.record_outputs((result, *echoed), given_numbers(form, values), tensors)[0]

    LIBRARY.define(op + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    LIBRARY.impl(op, real, "CompositeExplicitAutograd")
    LIBRARY.impl(op, with_autograd, "Autograd", with_keyset=True)
    LIBRARY.impl(op, lambda *given: dispatch(built_in(op), (), arguments_of(*given))[0], UNDER_A_TRANSFORM)
    torch.library.register_fake(f"phi::{op}", lambda first, *_: torch.empty_like(first), lib=LIBRARY)
