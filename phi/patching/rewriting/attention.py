"""Join the steps that lead up to attention's rotation: its projections, and the norms of its heads."""

import ast
from collections.abc import Container
from typing import Any

from phi.core.support.grouping import grouped
from phi.patching.rewriting.source import (
    Source,
    assigned,
    call,
    effects,
    load,
    mentions,
    name_of,
    overwrites_nothing,
    replace,
)

PROJECT, NORM_LATER, _PROJECTED = "<project>", "<norm later>", "<projected>"  # no program has such names


def join_projections(source: Source, linears: Container[str]) -> None:
    """`self.q(x)`, `self.k(x)` and `self.v(x)` become one call, which may decline. Each is then called as before."""
    body = source.definition.body
    found: list[tuple[int, Any]] = [
        (at, each)
        for at, statement in enumerate(body)
        for each in (effects(statement.value) if isinstance(statement, ast.Assign) else ())
        if source.child_called(each, linears)
    ]
    for name, group in grouped(found, lambda each: name_of(each[1].args[0])).items():
        span = body[group[0][0] : group[-1][0] + 1]
        if name and len(mentions(name, *span)) == len(group) > 1 and all(map(overwrites_nothing, span)):
            for index, (at, linear) in enumerate(group):
                result = ast.Subscript(load(_PROJECTED), ast.Constant(index), ast.Load())
                replace(body[at], linear, ast.IfExp(load(_PROJECTED), result, linear))
            joined = call(PROJECT, [load(name), *(linear.func for _, linear in group)], span[0])
            body.insert(group[-1][0] + 1, ast.Delete([ast.Name(_PROJECTED, ast.Del())]))
            body.insert(group[0][0], ast.Assign([ast.Name(_PROJECTED, ast.Store())], joined))
            return


def defer_norms(source: Source, norms: Container[str], rotations: Container[str | None]) -> set[str]:
    """`q = norm(x)`, transposed or not, is left to a rotation that is its only user. Gives the norms that are."""
    body, deferred = source.definition.body, set()
    for at, statement in enumerate(body):
        norm: Any = getattr(statement, "value", None)
        axes: list[ast.expr] = []
        match norm:
            case ast.Call(ast.Attribute(inner, "transpose"), [ast.Constant(1 | 2), ast.Constant(1 | 2)] as axes, []):
                norm = inner
        name, child = assigned(statement), source.child_called(norm, norms)
        if name and child and _is_only_rotated(name, body[at + 1 :], rotations):
            statement.value = call(NORM_LATER, [norm.func, *norm.args, *axes], norm)  # type: ignore[attr-defined]
            deferred.add(child)
    return deferred


def _is_only_rotated(name: str, later: list[ast.stmt], rotations: Container[str | None]) -> bool:
    """Whether its next use is as an argument of a rotation, whose result takes its name."""
    for statement in later:
        if not overwrites_nothing(statement):
            return False
        if mentions(name, statement):
            match statement:
                case ast.Assign([target], ast.Call(function, arguments) as value) if name_of(function) in rotations:
                    is_taken = name in map(name_of, arguments[:2]) and len(mentions(name, value)) == 1
                    return is_taken and bool(mentions(name, target))
            return False
    return False
