"""Compute the identity of a callable. It is stored, so a change to what is hashed needs a ledger migration."""

import argparse
import ast
import datetime
import decimal
import enum
import fractions
import functools
import hashlib
import inspect
import json
import os
import re
import sys
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Set
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from evolink_flows.pipeline.code.mutations import Mutations, get_cells, get_defaults, read_cell
from evolink_flows.pipeline.code.source import (
    find_source,
    is_defined_in_file,
    list_global_names,
    serialize_node,
)

_TEXT_TYPES = (
    *(PurePath, decimal.Decimal, fractions.Fraction, uuid.UUID, range, slice),
    *(datetime.date, datetime.time, datetime.timedelta),
)
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, bytearray)
_GENERATED_MEMBER = re.compile(r"_abc_impl|_is_protocol|_\w+_|model_config")
_LIBRARY_DIRECTORIES = frozenset({"site-packages", "dist-packages"})


class CodeIdentity(NamedTuple):
    digest: str
    has_source: bool
    """If False, some of the code cannot be compared with an earlier run's, so `digest` holds in this process only."""


def compute_identity(name: str, function: Callable[..., Any]) -> CodeIdentity:
    """Hash `name`, the bound arguments, and the source with what it names in its module. Blocks."""
    hasher = _Hasher(function)
    return CodeIdentity(_hash_json([name, hasher.hash_value(function)]), hasher.has_source)


def get_call_target(function: Any) -> Any:
    """Return the function or the class that defines `function`, inside its partials and decorators."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function if hasattr(function, "__qualname__") else type(function)


class _Hasher:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.has_source = True
        self._own_package = _get_package(get_call_target(function))
        self._mutations = Mutations(function, self._is_user_code)
        self._ancestors: list[int] = []
        self._digests: dict[int, tuple[Any, str]] = {}
        """By id. The value is kept, so that its id is not reused."""

    def hash_value(self, value: Any) -> str:
        if value is None or type(value) in _SCALAR_TYPES:
            return ascii(value)
        if id(value) in self._ancestors:
            return f"cycle {len(self._ancestors) - self._ancestors.index(id(value))}"
        if id(value) not in self._digests:
            self._ancestors.append(id(value))
            self._digests[id(value)] = value, _hash_json(self._describe_value(value))
            self._ancestors.pop()
        return self._digests[id(value)][1]

    def _describe_value(self, value: Any) -> Any:
        hash_value = self.hash_value
        if self._mutations.has_target(value) and not self._is_user_code(type(value)):
            return "state"
        match value:
            case FunctionType() if self._is_user_code(value):
                return self._describe_function(value)
            case type() if self._is_user_code(value):
                return self._describe_class(value)
            case functools.partial():
                return ["partial", *map(hash_value, (value.func, value.args, value.keywords))]
            case MethodType():
                return ["method", hash_value(value.__func__), hash_value(value.__self__)]
            case ModuleType():
                return ["module", re.sub(r"^_pipeline_\w+\.", "", value.__name__)]
            case enum.Enum():
                return ["enum", hash_value(type(value)), value.name, hash_value(value.value)]
            case re.Pattern():
                return ["pattern", hash_value(value.pattern), value.flags]
            case staticmethod() | classmethod():
                return hash_value(value.__func__)
            case property():
                return hash_value(value.fget)
            case functools.cached_property():
                return hash_value(value.func)
        if self._is_user_code(type(value)):
            return [hash_value(type(value)), self._describe_content(value), self._describe_attributes(value)]
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return hash_value(wrapped)
        if isinstance(value, SimpleNamespace | argparse.Namespace):
            return self._describe_attributes(value)
        if (content := self._describe_content(value)) is not None:
            return content
        # The source and the state of a library's object depend on its version.
        named = value if inspect.isroutine(value) or isinstance(value, type) else type(value)
        owner = value.__self__ if inspect.isbuiltin(value) else None
        owner = None if isinstance(owner, ModuleType) else owner
        return ["library", _get_package(named), getattr(named, "__name__", ""), hash_value(owner)]

    def _describe_content(self, value: Any) -> Any:
        hash_value = self.hash_value
        if self._mutations.has_target(value) or value is os.environ or isinstance(value, type):
            return None
        if isinstance(value, Mapping):
            keys = (key for key in value if not self._mutations.has_target(value, key))
            return ["mapping", sorted([hash_value(key), hash_value(value[key])] for key in keys)]
        if isinstance(value, Set):
            return ["set", sorted(map(hash_value, value))]
        if isinstance(value, list | tuple | deque):
            return ["sequence", list(map(hash_value, value))]
        if isinstance(value, _TEXT_TYPES):
            return ["text", str(value)]
        if hasattr(type(value), "tolist"):  # NumPy, and pandas's Series
            return ["array", hash_value(value.tolist())]
        if hasattr(type(value), "columns") and hasattr(type(value), "to_numpy"):  # pandas and polars
            return ["frame", hash_value({name: value[name].to_list() for name in value.columns})]
        return next((ascii(base.__repr__(value)) for base in _SCALAR_TYPES if isinstance(value, base)), None)

    def _describe_attributes(self, instance: Any) -> dict[str, str]:
        owner, state = type(instance), dict(getattr(instance, "__dict__", {}))
        for base in owner.__mro__:
            slots = (name for name, member in vars(base).items() if inspect.ismemberdescriptor(member))
            state |= {name: getattr(instance, name, None) for name in slots}
        if not all(
            self._is_user_code(base) or _get_package(base) in sys.stdlib_module_names
            for base in owner.__mro__
        ):
            # The private attributes of a library's base class depend on its version.
            own_names = self._list_attribute_names(owner)
            state = {name: value for name, value in state.items() if name[0] != "_" or name in own_names}
        return {
            name: self.hash_value(value)
            for name, value in state.items()
            if not name.startswith("__")
            and not self._mutations.has_target(instance, name)
            and not isinstance(inspect.getattr_static(owner, name, None), functools.cached_property)
        }

    def _list_attribute_names(self, owner: type) -> set[str]:
        """Return the attributes that the user's methods of `owner` name."""
        members = (
            member for base in owner.__mro__ if self._is_user_code(base) for member in vars(base).values()
        )
        sources = (find_source(member) for member in members if isinstance(member, FunctionType))
        nodes = (node for source in sources if source for node in ast.walk(source[1]))
        return {node.attr for node in nodes if isinstance(node, ast.Attribute)}

    def _describe_class(self, owner: type) -> Any:
        members = {}
        for name, member in vars(owner).items():
            if name.startswith("__") and name.endswith("__"):
                # Python and libraries generate such members, and differently in each version.
                code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
                if code is None or not code.co_qualname.endswith(f"{owner.__name__}.{name}"):
                    continue
            elif _GENERATED_MEMBER.fullmatch(name) or self._mutations.has_target(owner, name):
                continue
            members[name] = self.hash_value(member)
        bases = [self.hash_value(base) for base in owner.__bases__]
        return ["class", owner.__name__, bases, members]

    def _describe_function(self, function: FunctionType) -> Any:
        cells = {
            name: cell for name, cell in get_cells(function).items() if not self._mutations.has_target(cell)
        }
        bound = self.hash_value(
            get_defaults(function) | {name: read_cell(cell) for name, cell in cells.items()}
        )
        if (found := find_source(function)) is None:
            self.has_source = False
            # Its global names cannot be found either, so nothing but the code object is compared.
            return ["no source", _get_process_token(function.__code__), bound]
        source, node = found
        definitions = source.definitions if is_defined_in_file(function) else {}
        namespace, named = function.__globals__, {}
        names = sorted(list_global_names(node, function.__code__.co_freevars))
        for name in names:
            nodes: list[ast.AST] = definitions.get(name, [])
            if nodes:
                named[name] = serialize_node(nodes)
                names += sorted(set().union(*map(list_global_names, nodes)).difference(names))
            elif name in namespace and name[:2] != "__" and not self._mutations.has_target(namespace, name):
                named[name] = self.hash_value(namespace[name])
        return ["function", serialize_node(node), named, bound]

    def _is_user_code(self, value: Any) -> bool:
        """An installed package is a library, unless the callable itself comes from it."""
        package = _get_package(value)
        if isinstance(value, FunctionType):
            path = value.__globals__.get("__file__")
        else:
            path = getattr(sys.modules.get(value.__module__), "__file__", None)
        if path is None:
            return isinstance(value, FunctionType) or package not in sys.stdlib_module_names
        if package in sys.stdlib_module_names and PurePath(os.__file__).parent in PurePath(path).parents:
            return False
        return package == self._own_package or _LIBRARY_DIRECTORIES.isdisjoint(PurePath(path).parts)


@functools.cache
def _get_process_token(code: CodeType) -> str:
    return uuid.uuid4().hex


def _get_package(value: Any) -> str:
    """`functools.wraps` overwrites a function's `__module__`, but not its globals."""
    module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else None
    return str(module or getattr(value, "__module__", None) or "builtins").partition(".")[0]


def _hash_json(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:32]
