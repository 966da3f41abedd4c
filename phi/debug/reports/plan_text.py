"""A plan on one screen. What is alike shares a line."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from phi.core.support.grouping import grouped
from phi.debug.text import columns, counted, size, tensor
from phi.registry.define.kernel import Arg
from phi.registry.plan.route import Plan, Transform

WIDTH = 100


def plan_text(plan: Plan) -> str:
    sections = {
        "inputs": _tensors(plan.inputs, {}),
        "key": [str(plan.key)],
        "kernel": list(_winner(plan)),
        "rejected": list(_losers(plan)),
    }
    if plan.kernel is not None:
        remarks = {name: f"a view of {source}" for name, source in plan.aliases.items()}
        sections |= {
            "copies": list(_copies(plan.transforms)) or ["none"],
            "overrides": _overrides(plan.input_overrides | plan.output_overrides),
            "outputs": _outputs(plan, remarks),
        }
    labelled = ((label * (not at), line) for label, lines in sections.items() for at, line in enumerate(lines))
    return "\n".join((plan.key.op + "_" * plan.inplace, *(f"  {label:11}{line}" for label, line in labelled)))


def _wrapped(names: Iterable[str]) -> list[str]:
    return textwrap.wrap(", ".join(names), WIDTH - 13, break_long_words=False, break_on_hyphens=False)


def _described(names: list[str], description: str) -> list[str]:
    *first, last = _wrapped(names)
    fits = len(last) + len(description) < WIDTH - 15
    return [*first, f"{last}: {description}"] if fits else [*first, f"{last}:", f"    {description}"]


def _tensors(metas: Mapping[str, Any], remarks: Mapping[str, str]) -> list[str]:
    rows = [
        [name, *_cells(meta), *filter(None, [remarks.get(name)])] for name, meta in metas.items() if meta is not None
    ]
    return columns(rows, indent="")


def _cells(meta: Any) -> list[str]:
    if not isinstance(meta, list):
        return tensor(meta)
    kinds = ", ".join(dict.fromkeys(f"{each.dtype} on {each.place}" for each in meta))
    views = sum(not each.is_contiguous for each in meta)
    total = size(sum(each.nbytes for each in meta))
    return [f"{counted(len(meta), 'tensor')}, {total}: {kinds}" + f"; {views:,} not row-major" * bool(views)]


def _outputs(plan: Plan, remarks: Mapping[str, str]) -> list[str]:
    returned = plan.route.returned_inputs
    new = _tensors({name: meta for name, meta in plan.outputs.items() if name not in returned}, remarks)
    in_place = _wrapped(f"{name} is {partner}" for name, partner in returned.items())
    return [*in_place, *new] or ["none"]


def _winner(plan: Plan) -> Iterator[str]:
    kernel = plan.kernel
    if kernel is None:
        yield "none fits" if plan.candidates else "none: the op has no kernels"
        return
    fallback = ", as the fallback for a GPU call" * plan.fallback
    yield f"{kernel.name} ({kernel.backend}, {kernel.layout}, priority {kernel.priority:g}){fallback}"
    yield kernel.source


def _losers(plan: Plan) -> Iterator[str]:
    for reason, group in grouped((each for each in plan.candidates if each.reason), lambda each: each.reason).items():
        yield from _described([each.kernel.name for each in group], str(reason))


def _copies(transforms: list[Transform]) -> Iterator[str]:
    """A cause and its advice are given once, after all the copies that they explain."""
    by_argument = grouped(transforms, lambda each: (each.argument.partition("[")[0], each.kind))
    for alike in grouped(by_argument.values(), lambda items: (items[0].reason, items[0].advice)).values():
        rows = []
        for first, *others in alike:
            nbytes = sum(each.nbytes for each in (first, *others))
            amount = f"{nbytes} bytes" + f" ({size(nbytes)})" * (nbytes >= 1024)
            rows.append([first.argument + f" and {len(others):,} more" * bool(others), first.kind, amount])
        yield from columns(rows, indent="")
        yield f"    {alike[0][0].reason}"
        yield from textwrap.wrap(f"to avoid it, {alike[0][0].advice}", WIDTH - 13, **_INDENTED)


_INDENTED: dict[str, Any] = {"initial_indent": "    ", "subsequent_indent": "    ", "break_on_hyphens": False}


def _overrides(overrides: Mapping[str, Arg]) -> list[str]:
    lines = []
    for override, names in grouped(overrides, lambda name: overrides[name]).items():
        dtypes = " or ".join(override.dtype) if isinstance(override.dtype, tuple) else override.dtype
        parts = (f"{what} {value}" for what, value in (("dtype", dtypes), ("backend", override.backend)) if value)
        lines += _described(names, ", ".join(parts) or "no change")
    return lines
