"""Find the source of a function, and serialize it without comments, docstrings, formatting or positions."""

import ast
import functools
import importlib.machinery
import inspect
import symtable
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "difference_update", "discard", "extend", "extendleft", "insert"}
    | {"move_to_end", "pop", "popitem", "popleft", "remove", "rotate", "setdefault", "subtract", "update"}
)
_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "simple", "str", "is_lazy"})
_BLOCK_FIELDS = ("body", "handlers", "cases", "orelse", "finalbody")

_sources_by_import: dict[tuple[int, int], tuple[object, ModuleSource | None]] = {}
"""A file that is edited after its import must not change the identity of the code that is running."""


class ModuleSource:
    def __init__(self, text: str) -> None:
        self._text = text
        with warnings.catch_warnings(action="ignore"):
            self._tree = ast.parse(text)
        self._functions: dict[int, list[FunctionNode]] = defaultdict(list)
        for node in ast.walk(self._tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                self._functions[[*getattr(node, "decorator_list", ()), node][0].lineno].append(node)

    def find_function(self, code: CodeType) -> FunctionNode | None:
        nodes = self._functions.get(code.co_firstlineno, [])
        nodes = [node for node in nodes if getattr(node, "name", "<lambda>") == code.co_name]
        # Of several lambdas on one line, it is the innermost one that contains the instructions.
        return max(reversed(nodes), key=lambda node: _count_instructions(code, node), default=None)

    @functools.cached_property
    def definitions(self) -> dict[str, list[ast.AST]]:
        """By global name, the top-level statements that bind or modify it, after their conditions."""
        definitions: dict[str, list[ast.AST]] = defaultdict(list)
        loop_variables: set[str] = set()
        for conditions, statement in _iter_statements(self._tree.body, ()):
            for name in _list_defined_names(statement):
                definitions[name] += [*conditions, statement]
                if isinstance(statement, ast.comprehension):
                    loop_variables.add(name)
        return {name: nodes for name, nodes in definitions.items() if name not in loop_variables}

    @functools.cached_property
    def code_objects(self) -> set[CodeType]:
        with warnings.catch_warnings(action="ignore"):
            found = [compile(self._text, "<source>", "exec", dont_inherit=True)]
        for code in found:
            found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        return set(found)


def find_source(function: FunctionType) -> tuple[ModuleSource, FunctionNode] | None:
    """Return None if `function` has no source, or if its file no longer has the code that was imported."""
    code, namespace = function.__code__, function.__globals__
    if is_defined_in_file(function):
        key = id(namespace), id(spec := namespace.get("__spec__"))
        if key not in _sources_by_import:
            _sources_by_import[key] = (namespace, spec), _read_source(function)
        source = _sources_by_import[key][1]
        is_compiled_unchanged = type(namespace.get("__loader__")) is importlib.machinery.SourceFileLoader
        if source and is_compiled_unchanged and code not in source.code_objects:
            return None
    else:
        source = _read_source(function)
    node = source.find_function(code) if source else None
    return (source, node) if source and node else None


def is_defined_in_file(function: FunctionType) -> bool:
    """False in a notebook or a REPL, where any cell may have bound a global name."""
    return function.__globals__.get("__file__") == function.__code__.co_filename


def serialize_node(node: Any) -> Any:
    """Empty fields are omitted, so that a field which a later Python adds changes nothing."""
    if isinstance(node, list):
        return [serialize_node(item) for item in node if not _has_no_effect(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {name: serialize_node(value) for name, value in ast.iter_fields(node)}
    return [
        type(node).__name__,
        {name: value for name, value in fields.items() if value and name not in _IGNORED_FIELDS},
    ]


def list_global_names(node: ast.AST, free_names: Sequence[str] = ()) -> set[str]:
    """Return the global names that `node` uses. `free_names` are the variables of its enclosing functions."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return set()
    if not isinstance(node, ast.stmt | ast.Lambda):
        return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
    if free_names:
        scope: Any = ast.parse(f"def _({', '.join(free_names)}): pass").body[0]
        scope.body, node = [node if isinstance(node, ast.stmt) else ast.Expr(node)], scope
    with warnings.catch_warnings(action="ignore"):
        tables = [symtable.symtable(ast.unparse(node), "<source>", "exec")]
    names = set()
    for table in tables:
        tables += table.get_children()
        # A class body reads a global name before it binds its own, as in `LIMIT = LIMIT`.
        is_class = table.get_type() == symtable.SymbolTableType.CLASS
        names |= {
            symbol.get_name()
            for symbol in table.get_symbols()
            if symbol.is_referenced() and (symbol.is_global() or is_class)
        }
    return names


def _read_source(function: FunctionType) -> ModuleSource | None:
    try:
        return ModuleSource("".join(inspect.findsource(function)[0]))
    except OSError, SyntaxError:
        return None


def _count_instructions(code: CodeType, node: FunctionNode) -> int:
    body = node.body if isinstance(node, ast.Lambda) else node
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return sum(
        start <= (line or 0, column or 0) and (end_line or 0, end_column or 0) <= end
        for line, end_line, column, end_column in code.co_positions()
    )


def _has_no_effect(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _iter_statements(
    body: Iterable[Any], conditions: tuple[ast.AST, ...]
) -> Iterator[tuple[tuple[ast.AST, ...], ast.AST]]:
    """Split blocks and imports, so that a name does not depend on its unrelated neighbours."""
    for node in body:
        if isinstance(node, ast.Import):
            yield from ((conditions, ast.Import([alias])) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (
                (conditions, ast.ImportFrom(node.module, [alias], node.level)) for alias in node.names
            )
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or not any(
            hasattr(node, name) for name in _BLOCK_FIELDS
        ):
            yield conditions, node
        else:
            headers = [getattr(node, name, None) for name in ("test", "iter", "subject", "pattern", "guard")]
            if isinstance(node, ast.For):
                yield conditions, ast.comprehension(node.target, node.iter, [], 0)
            yield from ((conditions, item) for item in getattr(node, "items", ()))
            for name in _BLOCK_FIELDS:
                yield from _iter_statements(getattr(node, name, ()), (*conditions, *filter(None, headers)))


def _list_defined_names(node: ast.AST) -> set[str]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return {node.name}
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return {alias.asname or alias.name.partition(".")[0]}
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in MUTATING_METHODS:
            return _list_target_names(target)
    fields = ("target", "optional_vars", "name")
    targets = [*getattr(node, "targets", ()), *(getattr(node, name, None) for name in fields)]
    return set().union(*map(_list_target_names, targets))


def _list_target_names(target: ast.AST | None) -> set[str]:
    match target:
        case ast.Name():
            return {target.id}
        case ast.Attribute() | ast.Subscript() | ast.Starred():
            return _list_target_names(target.value)
        case ast.Tuple() | ast.List():
            return set().union(*map(_list_target_names, target.elts))
    return set()
