"""Find the residual adds beside a block's norms in its source, where it can be seen that nothing comes between them."""

import ast
import linecache
from collections.abc import Container, Iterator
from types import CodeType, FunctionType
from typing import Any

ADD_AND_NORM, NORM_AND_FORK, _NORMED = "<add and norm>", "<norm and fork>", "<normed>"  # no program has such names
_WITHOUT_EFFECT = ast.Name, ast.Attribute, ast.Constant, ast.expr_context, ast.operator, ast.keyword, ast.Tuple
_IN_ORDER = (*_WITHOUT_EFFECT, ast.Call, ast.BinOp, ast.Subscript)  # each evaluates all of its parts, left to right


def with_fused_adds(function: FunctionType, norms: Container[str]) -> tuple[CodeType, set[str]]:
    """Its new code, and those of the children `norms` that have taken in an add.

    There are none unless the source can be read and still compiles to the code that is loaded.
    """
    code = function.__code__
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except (SyntaxError, ValueError):
        return code, set()
    definition = next((node for node in ast.walk(tree) if _defines(node, code)), None)
    if not isinstance(definition, ast.FunctionDef) or not code.co_argcount or _compiled(tree, code) != code:
        return code, set()
    fuser = _Fuser(code.co_varnames[0], norms)
    fuser.fork_before_adds(fuser.visit(definition).body)
    return _compiled(ast.fix_missing_locations(tree), code) or code, fuser.fused


def _defines(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        return False
    return (node.decorator_list or [node])[0].lineno == code.co_firstlineno


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, since its imports and its classes shape a function's code."""
    pending = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in pending:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
    return None


class _Fuser(ast.NodeTransformer):
    def __init__(self, own_name: str, norms: Container[str]) -> None:
        self._own_name, self._norms = own_name, norms
        self.fused: set[str] = set()

    def visit_Call(self, call: ast.Call) -> ast.expr:
        """`norm(a + b)`."""
        self.generic_visit(call)
        if not self._is_norm(call) or (terms := _terms(call.args[0])) is None:
            return call
        return ast.copy_location(
            ast.Subscript(self._call(ADD_AND_NORM, call, *terms), ast.Constant(0), ast.Load()), call
        )

    def generic_visit(self, node: ast.AST) -> Any:
        """`x = a + b`, then any `residual = x`, and then a statement that starts with `norm(x)`."""
        super().generic_visit(node)
        for field in ("body", "orelse") if isinstance(node, ast.FunctionDef | ast.If | ast.For | ast.With) else ():
            block = getattr(node, field, [])
            for at, start, name, call in self._norms_of_names(block):
                before = block[start - 1] if start else None
                if _assigned(before) == name and (terms := _terms(before.value)):  # type: ignore[union-attr]
                    block[start - 1] = self._hoisted(block[at], call, name, ADD_AND_NORM, *terms)
        return node

    def fork_before_adds(self, body: list[ast.stmt]) -> None:
        """Any `residual = x`, and then a statement that starts with `norm(x)`, where all else only adds them."""
        for at, start, name, call in reversed(list(self._norms_of_names(body))):
            aliases = {name, *map(_assigned, body[start:at])}
            uses = [use for alias in aliases for use in _uses(alias, body[at:]) if use is not call]
            if uses and all(map(_terms, uses)):
                body.insert(start, self._hoisted(body[at], call, name, NORM_AND_FORK, ast.Name(name, ast.Load())))

    def _norms_of_names(self, block: list[ast.stmt]) -> Iterator[tuple[int, int, str, ast.Call]]:
        """The statements that start with `norm(name)`, each with where the copies of that name before it start."""
        for at, statement in enumerate(block):
            value = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
            call = value and next((x for x in _in_order(value) if not isinstance(x, _WITHOUT_EFFECT)), None)
            if isinstance(call, ast.Call) and self._is_norm(call) and isinstance(call.args[0], ast.Name):
                name, start = call.args[0].id, at
                while start and _assigned(block[start - 1]) and _name(block[start - 1].value) == name:  # type: ignore[attr-defined]
                    start -= 1
                yield at, start, name, call

    def _is_norm(self, call: ast.Call) -> bool:
        child = call.func
        is_child = isinstance(child, ast.Attribute) and _name(child.value) == self._own_name
        return is_child and child.attr in self._norms and len(call.args) == 1 and not call.keywords  # type: ignore[attr-defined]

    def _call(self, helper: str, norm: ast.Call, *arguments: ast.expr) -> ast.Call:
        self.fused.add(norm.func.attr)  # type: ignore[attr-defined]
        return ast.copy_location(ast.Call(ast.Name(helper, ast.Load()), [norm.func, *arguments], []), norm)

    def _hoisted(self, user: ast.stmt, norm: ast.Call, name: str, helper: str, *arguments: ast.expr) -> ast.stmt:
        """A statement that sets `name` and the norm's result, which `user` then reads."""
        _Replacer(norm, ast.Name(_NORMED, ast.Load())).visit(user)
        targets = ast.Tuple([ast.Name(_NORMED, ast.Store()), ast.Name(name, ast.Store())], ast.Store())
        return ast.copy_location(ast.Assign([targets], self._call(helper, norm, *arguments)), user)


class _Replacer(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> Any:
        return self._new if node is self._old else self.generic_visit(node)


def _name(node: ast.AST | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _assigned(statement: ast.stmt | None) -> str | None:
    return _name(statement.targets[0]) if isinstance(statement, ast.Assign) and len(statement.targets) == 1 else None


def _terms(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    return (node.left, node.right) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) else None


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """As they are evaluated. A node that may skip or repeat its parts comes whole."""
    for part in ast.iter_child_nodes(node) if isinstance(node, _IN_ORDER) else ():
        yield from _in_order(part)
    yield node


def _uses(name: str | None, statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes that take the variable's value, until a statement sets it anew."""
    for statement in statements:
        for node in ast.walk(statement):
            for part in ast.iter_child_nodes(node):
                if _name(part) == name and (isinstance(part.ctx, ast.Load) or isinstance(node, ast.AugAssign)):  # type: ignore[attr-defined]
                    yield node
        if _assigned(statement) == name:
            return
