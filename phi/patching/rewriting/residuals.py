"""Move the residual adds beside a block's norms into them."""

import ast
from collections.abc import Container, Iterator
from typing import Any

from phi.patching.rewriting.source import Source, assigned, call, effects, load, name_of, replace

ADD_AND_NORM, NORM_AND_FORK = "<add and norm>", "<norm and fork>"  # no program has such names


def fuse_residual_adds(source: Source, norms: Container[str]) -> set[str]:
    """Gives those of the children `norms` that have taken in an add."""
    fused, body = set(), source.definition.body

    # norm(a + b)
    for norm in reversed([*ast.walk(source.definition)]):
        if isinstance(norm, ast.Call) and source.child_called(norm, norms) and (terms := _terms(norm.args[0])):
            both = call(ADD_AND_NORM, [norm.func, *terms], norm)
            replace(source.definition, norm, ast.Subscript(both, ast.Constant(0), ast.Load()))
            fused.add(source.child_called(norm, norms))

    # x = a + b; any `residual = x`; and a statement that starts with norm(x)
    for block in _blocks(source.definition):
        for at, start, name, norm in _norms_of_names(source, block, norms):
            if start and assigned(block[start - 1]) == name and (terms := _terms(block[start - 1].value)):
                block[start - 1] = _hoisted(block[at], norm, name, ADD_AND_NORM, terms)
                fused.add(source.child_called(norm, norms))

    # The same without the sum, if all else only adds x to something. Then the two gradients are added in the norm's.
    for at, start, name, norm in reversed([*_norms_of_names(source, body, norms)]):
        aliases = {name, *map(assigned, body[start:at])}
        uses = [use for alias in aliases for use in _uses(alias, body[at:]) if use is not norm]
        if uses and all(_terms(use) or name_of(getattr(use, "func", None)) == ADD_AND_NORM for use in uses):
            body.insert(start, _hoisted(body[at], norm, name, NORM_AND_FORK, [load(name)]))
            fused.add(source.child_called(norm, norms))
    return set(filter(None, fused))


def _blocks(definition: ast.FunctionDef) -> list[list[Any]]:
    owners = [node for node in ast.walk(definition) if isinstance(node, ast.If | ast.For | ast.With)]
    return [definition.body, *(getattr(node, field, []) for node in owners for field in ("body", "orelse"))]


def _norms_of_names(source: Source, block: list[Any], norms: Container[str]) -> Iterator[tuple[int, int, str, Any]]:
    """The statements that start with `norm(name)`, each with where the copies of that name before it start."""
    for at, statement in enumerate(block):
        value = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
        first: Any = value and next(effects(value), None)
        if source.child_called(first, norms) and (name := name_of(first.args[0])):
            start = at
            while start and assigned(block[start - 1]) and name_of(block[start - 1].value) == name:
                start -= 1
            yield at, start, name, first


def _hoisted(user: ast.stmt, norm: ast.Call, name: str, helper: str, arguments: list[ast.expr]) -> ast.stmt:
    """A statement that sets `name` and the norm's result, which `user` then reads."""
    normed = f"<normed at {norm.lineno}:{norm.col_offset}>"
    replace(user, norm, load(normed))
    targets = ast.Tuple([ast.Name(normed, ast.Store()), ast.Name(name, ast.Store())], ast.Store())
    return ast.copy_location(ast.Assign([targets], call(helper, [norm.func, *arguments], norm)), user)


def _terms(node: ast.AST) -> list[ast.expr]:
    return [node.left, node.right] if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) else []


def _uses(name: str | None, statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes that take the variable's value, until a statement sets it anew."""
    for statement in statements:
        for node in ast.walk(statement):
            for part in ast.iter_child_nodes(node):
                is_read = isinstance(getattr(part, "ctx", None), ast.Load) or isinstance(node, ast.AugAssign)
                if name_of(part) == name and is_read:
                    yield node
        if assigned(statement) == name:
            return
