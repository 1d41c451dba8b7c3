"""Imports and names the user's checks and scoring functions."""

import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import itertools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

from msgspec.structs import replace

from evolink_flows.core.pipeline import StepSpec
from evolink_flows.core.text import redact_secrets
from evolink_flows.manifest.table import quote_value
from evolink_flows.pipeline.origin import KeyPath, Origin
lazy from evolink_flows.pipeline.code.former_names import build_former_name
lazy from evolink_flows.pipeline.code.identity import compute_identity

_FUNCTION_NAME = re.compile(r"(\w+(?:\.\w+)*):(\w+(?:\.\w+)*)")


class FunctionRegistry:
    def __init__(self, directory: Path | None = None) -> None:
        """Modules are searched in `directory`, in the working directory and among installed packages."""
        self._directory = directory
        self.functions: dict[str, Callable[..., Any]] = {}
        self.identities: dict[str, str] = {}
        self.former_names: dict[str, str] = {}
        """The current name, by the name that ledger format 2 had for the function."""

    def register(self, function: str | Callable[..., Any], path: KeyPath, origin: Origin) -> str:
        """The name under which plans and check outcomes refer to `function`."""
        try:
            if callable(function):
                base_name, former_name = _build_name(function), build_former_name(function)
            else:
                base_name = former_name = str(function).strip()
                function = self._import_function(base_name, path, origin)
            identity = compute_identity(base_name, function).digest
        except RecursionError:
            message = "The function's bound arguments are nested too deeply to compare. Load them inside it."
            raise origin.build_error(path, message) from None
        name = _find_unused_name(base_name, lambda name: self.functions.get(name, function) == function)
        self.functions[name], self.identities[name] = function, identity
        if former_name != base_name:
            former_name = _find_unused_name(former_name, lambda key: self.former_names.get(key, name) == name)
            self.former_names[former_name] = name
        return name

    def add_identities(self, step: StepSpec) -> StepSpec:
        """Return `step` with the identities and former names of its functions, which are registered."""
        names = step.function_names
        return replace(
            step,
            identities={name: self.identities[name] for name in names},
            former_names={former: name for former, name in self.former_names.items() if name in names},
        )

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


def _find_unused_name(base_name: str, is_available: Callable[[str], bool]) -> str:
    numbered_names = (f"{base_name}-{number}" for number in itertools.count(2))
    return next(filter(is_available, itertools.chain([base_name], numbered_names)))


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
    """Callables that share a qualified name, such as lambdas, differ by identity and not by their order."""
    target = function.func if isinstance(function, functools.partial) else function
    named = target if hasattr(target, "__qualname__") else type(target)
    name = f"{named.__module__}:{named.__qualname__}"
    if named is function and "<" not in name and not isinstance(function, MethodType):
        return name
    return f"{name}-{compute_identity(name, function).digest[:8]}"
