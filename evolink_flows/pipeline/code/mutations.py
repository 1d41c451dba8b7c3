"""Find the bound state that a callable modifies, such as a cache or a counter, without calling it."""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

from evolink_flows.pipeline.code.source import MUTATING_METHODS, FunctionNode, find_source

_UNKNOWN: Any = object()
_CONTENT: Any = object()


class Mutations:
    def __init__(self, function: Callable[..., Any], is_user_code: Callable[[Any], bool]) -> None:
        self._is_user_code = is_user_code
        self._targets: set[tuple[int, Any]] = set()
        self._visited_calls: set[tuple[Any, ...]] = set()
        self.visit_call(function, (), {})

    def has_target(self, owner: object, key: Any = _CONTENT) -> bool:
        """Whether the code modifies the attribute or item `key` of `owner`, or without `key` its content."""
        return (id(owner), key) in self._targets

    def add_target(self, owner: object, key: Any = _CONTENT) -> None:
        self._targets.add((id(owner), key))

    def visit_call(self, callee: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        if isinstance(callee, functools.partial):
            self.visit_call(callee.func, [*callee.args, *args], {**callee.keywords, **keywords})
        elif isinstance(callee, MethodType):
            self.visit_call(callee.__func__, [callee.__self__, *args], keywords)
        elif isinstance(callee, FunctionType) and self._is_user_code(callee):
            self._visit_function(callee, args, keywords)
        elif callable(callee) and not isinstance(callee, type | FunctionType):
            method = inspect.getattr_static(type(callee), "__call__", None)
            if isinstance(method, FunctionType):
                self.visit_call(method, [callee, *args], keywords)
        if (wrapped := inspect.getattr_static(callee, "__wrapped__", None)) and not isinstance(callee, type):
            self.visit_call(wrapped, args, keywords)

    def _visit_function(
        self, function: FunctionType, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        code = function.__code__
        names = code.co_varnames[: code.co_argcount]
        variables = dict.fromkeys((*code.co_varnames, *code.co_cellvars), _UNKNOWN)
        variables |= get_defaults(function) | dict(zip(names, args, strict=False)) | dict(keywords)
        call = (function, *map(id, variables.values()))
        if call not in self._visited_calls and (source := find_source(function)):
            self._visited_calls.add(call)
            _FunctionVisitor(self, function, variables).visit_body(source[1])


def get_defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(defaults) | (function.__kwdefaults__ or {})


def get_cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def read_cell(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # The enclosing function has not assigned the variable yet.
        return cell.cell_contents
    return None


class _FunctionVisitor(ast.NodeVisitor):
    def __init__(self, mutations: Mutations, function: FunctionType, variables: dict[str, Any]) -> None:
        self._mutations = mutations
        self._globals = function.__globals__
        self._cells = get_cells(function)
        self._variables = variables

    def visit_body(self, node: FunctionNode) -> None:
        for child in node.body if isinstance(node.body, list) else [node.body]:
            self.visit(child)

    def visit_Global(self, node: ast.Global) -> None:
        for name in node.names:
            self._mutations.add_target(self._globals, name)

    def visit_Nonlocal(self, node: ast.Nonlocal) -> None:
        for name in self._cells.keys() & node.names:
            self._mutations.add_target(self._cells[name])

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        value = self._resolve_value(node.value)
        self._variables |= {target.id: value for target in node.targets if isinstance(target, ast.Name)}

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.generic_visit(node)
        self._add_container(node.target)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        self.generic_visit(node)
        owner = self._resolve_value(node.value)
        if not isinstance(node.ctx, ast.Load):
            self._mutations.add_target(owner, node.attr)
        elif isinstance(member := inspect.getattr_static(owner, node.attr, None), property):
            self._mutations.visit_call(member.fget, [owner], {})

    def visit_Subscript(self, node: ast.Subscript) -> None:
        self.generic_visit(node)
        owner = self._resolve_value(node.value)
        if isinstance(node.ctx, ast.Load):
            if isinstance(owner, dict) and getattr(owner, "default_factory", None):
                self._mutations.add_target(owner)
        elif isinstance(node.slice, ast.Constant) and isinstance(owner, dict):
            self._mutations.add_target(owner, node.slice.value)
        else:
            self._add_container(node.value)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in MUTATING_METHODS:
            self._add_container(node.func.value)
        keywords = {
            keyword.arg: self._resolve_value(keyword.value) for keyword in node.keywords if keyword.arg
        }
        args = [self._resolve_value(argument) for argument in node.args]
        self._mutations.visit_call(self._resolve_value(node.func), args, keywords)

    def _add_container(self, node: ast.expr) -> None:
        """An item with a computed key, as in `seen[key].append(name)`, stands for its container."""
        while (value := self._resolve_value(node)) is _UNKNOWN and isinstance(node, ast.Subscript):
            node = node.value
        if type(value).__hash__ is None:
            self._mutations.add_target(value)

    def _resolve_value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in self._variables:
                return self._variables[name]
            case ast.Name(name):
                return (
                    read_cell(self._cells[name]) if name in self._cells else self._globals.get(name, _UNKNOWN)
                )
            case ast.Attribute(value, name):
                return _get_attribute(self._resolve_value(value), name)
            case ast.Subscript(value, ast.Constant(key)):
                owner = self._resolve_value(value)
                return dict.get(owner, key, _UNKNOWN) if isinstance(owner, dict) else _UNKNOWN
        return _UNKNOWN


def _get_attribute(owner: Any, name: str) -> Any:
    """Like `getattr`, but it runs no property."""
    member = inspect.getattr_static(owner, name, _UNKNOWN)
    if inspect.ismemberdescriptor(member) or isinstance(member, FunctionType | classmethod | staticmethod):
        return getattr(owner, name, _UNKNOWN)
    return member
