"""Imports and names the user's checks and scoring functions."""

import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from evolink_flows.core.text import redact_secrets
from evolink_flows.manifest.table import quote_value
from evolink_flows.pipeline.origin import KeyPath, Origin

_FUNCTION_NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")


class FunctionRegistry:
    def __init__(self, directory: Path | None = None) -> None:
        """Modules are searched in `directory`, in the working directory and among installed packages."""
        self._directory = directory
        self.functions: dict[str, Callable[..., Any]] = {}

    def register(self, function: str | Callable[..., Any], path: KeyPath, origin: Origin) -> str:
        """The name under which plans and check outcomes refer to `function`."""
        if callable(function):
            base_name = _build_name(function)
        else:
            base_name = str(function).strip()
            function = self._import_function(base_name, path, origin)
        name, suffix = base_name, 1
        while self.functions.setdefault(name, function) != function:
            suffix += 1
            name = f"{base_name}-{suffix}"
        return name

    def _import_function(self, name: str, path: KeyPath, origin: Origin) -> Callable[..., Any]:
        match = _FUNCTION_NAME.fullmatch(name)
        if match is None or match[1].endswith(".py"):
            message = f"Write module:function, such as shop.checks:is_sharp, not {quote_value(name)}."
            raise origin.build_error(path, message)
        directories = list(dict.fromkeys(filter(None, [self._directory, Path.cwd().resolve()])))
        try:
            module = _import_module(match[1], directories)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{match[1]}.".startswith(f"{error.name}."):
                locations = " or ".join(map(str, directories))
                message = (
                    f"The module {quote_value(match[1])} was not found. Install it, or put it in {locations}."
                )
            else:
                cause = redact_secrets(f"{type(error).__name__}: {error}")
                message = f"Importing {quote_value(match[1])} raised {cause}. Fix the module."
            raise origin.build_error(path, message) from error
        function: Any = module
        for attribute in match[2].split("."):
            function = getattr(function, attribute, None)
        if not callable(function):
            message = f"The module {quote_value(match[1])} has no function {quote_value(match[2])}. Define it there."
            raise origin.build_error(path, message)
        return function  # type: ignore[no-any-return]


def _import_module(name: str, directories: list[Path]) -> ModuleType:
    # The entries stay, because a function may import a sibling module when it is called.
    sys.path.extend(str(directory) for directory in directories if str(directory) not in sys.path)
    importlib.invalidate_caches()
    relative = name.replace(".", "/")
    for directory in directories:
        for file in (directory / relative / "__init__.py", directory / f"{relative}.py"):
            if file.is_file():
                return _import_local_module(name, directory, file)
    return importlib.import_module(name)


def _import_local_module(name: str, directory: Path, file: Path) -> ModuleType:
    """Imports `file`, even if the standard library or another pipeline has a module called `name`."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError, ValueError:
        spec = None
    if spec and spec.origin and Path(spec.origin).resolve() == file.resolve():
        return importlib.import_module(name)
    package = f"_pipeline_{hashlib.sha256(bytes(directory)).hexdigest()[:12]}"
    package_spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
    package_spec.submodule_search_locations = [str(directory)]
    sys.modules.setdefault(package, importlib.util.module_from_spec(package_spec))
    return importlib.import_module(f"{package}.{name}")


def _build_name(function: Callable[..., Any]) -> str:
    """Check outcomes are stored by name, so a name must not depend on the order of the checks."""
    target = function.func if isinstance(function, functools.partial) else function
    named = target if hasattr(target, "__qualname__") else type(target)
    name = f"{named.__module__}:{named.__qualname__}"
    if named is function and "<" not in name and not isinstance(function, MethodType):
        return name
    return f"{name}-{hashlib.sha256(repr(_describe_value(function)).encode()).hexdigest()[:8]}"


def _describe_value(value: Any, depth: int = 0) -> Any:
    """The code and immutable values that distinguish a callable, without addresses or line numbers."""
    if isinstance(value, str | bytes | int | float | Path | None):
        return value
    parts: list[Any] = []
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, FunctionType):
        cells = [_read_cell(cell) for cell in value.__closure__ or ()]
        parts = [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *cells]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, *value.keywords.items()]
    elif isinstance(value, MethodType):
        parts = [*getattr(value.__self__, "__dict__", {}).items()]
    elif depth == 0:
        parts = [*getattr(value, "__dict__", {}).items()]
    return [type(value).__name__, *(_describe_value(part, depth + 1) for part in parts if depth < 6)]


def _read_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the enclosing function has not assigned the variable yet
        return None
