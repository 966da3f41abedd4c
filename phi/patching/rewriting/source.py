"""A function's syntax tree, the questions that are asked of it, and the code that an edited one gives."""

import ast
import linecache
from collections.abc import Container, Iterator
from types import CodeType, FunctionType
from typing import Any

_WITHOUT_EFFECT = ast.Name, ast.Attribute, ast.Constant, ast.expr_context, ast.operator, ast.keyword, ast.Tuple
_IN_ORDER = (*_WITHOUT_EFFECT, ast.Call, ast.BinOp, ast.Subscript)  # each evaluates all of its parts, left to right


class Source:
    """Of a method."""

    def __init__(self, file: ast.Module, definition: ast.FunctionDef, code: CodeType) -> None:
        self._file, self.definition, self._code = file, definition, code

    @classmethod
    def of(cls, function: FunctionType) -> "Source | None":
        """None unless it can be read, and still compiles to the code that is loaded."""
        code = function.__code__
        try:
            file = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
        except (SyntaxError, ValueError):
            return None
        for node in ast.walk(file) if code.co_argcount else ():
            if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
                source = cls(file, node, code)
                return source if source.compiled() == code else None
        return None

    def compiled(self) -> CodeType | None:
        """With the whole file, whose imports and classes shape a function's code."""
        pending = [compile(ast.fix_missing_locations(self._file), self._code.co_filename, "exec", dont_inherit=True)]
        for code in pending:
            if (code.co_name, code.co_firstlineno) == (self._code.co_name, self._code.co_firstlineno):
                return code
            pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        return None

    def child_called(self, node: Any, among: Container[str]) -> str | None:
        """For `self.child(argument)`."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), child), [argument], []):
                is_own = owner == self._code.co_varnames[0] and not isinstance(argument, ast.Starred)
                return child if is_own and child in among else None
        return None


def _first_line(definition: ast.FunctionDef) -> int:
    return min([definition.lineno, *(each.lineno for each in definition.decorator_list)])


def name_of(node: ast.AST | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def assigned(statement: ast.stmt | None) -> str | None:
    return name_of(statement.targets[0]) if isinstance(statement, ast.Assign) and len(statement.targets) == 1 else None


def mentions(name: str | None, *nodes: ast.AST) -> list[ast.AST]:
    return [each for node in nodes for each in ast.walk(node) if name_of(each) == name]


def effects(node: ast.AST) -> Iterator[ast.AST]:
    """The calls and other steps, as they are evaluated. A node that may skip or repeat its parts comes whole."""
    for part in ast.iter_child_nodes(node) if isinstance(node, _IN_ORDER) else ():
        yield from effects(part)
    if not isinstance(node, _WITHOUT_EFFECT):
        yield node


def overwrites_nothing(statement: ast.stmt) -> bool:
    """It only binds names, and calls nothing that is spelled as working in place."""
    for node in ast.walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, ast.Name | ast.Tuple):
            return False
        if isinstance(node, ast.Attribute) and node.attr.endswith("_"):
            return False
        if isinstance(node, ast.keyword) and node.arg in ("out", "inplace"):
            return False
    return isinstance(statement, ast.Assign)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def call(helper: str, arguments: list[ast.expr], at: ast.AST) -> ast.Call:
    return ast.copy_location(ast.Call(load(helper), arguments, []), at)


def replace(within: ast.AST, old: ast.AST, new: ast.AST) -> None:
    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return new if node is old else self.generic_visit(node)

    Replacer().visit(within)
