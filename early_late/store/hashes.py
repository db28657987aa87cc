"""Hashes of the data, weights and code behind a run, so that an edit never reuses old results."""

import ast
import hashlib
import inspect
import os
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from early_late.base.errors import UserError
from early_late.config.parts import IMPORTED_AT, nested_targets
from early_late.config.schema import PARTS, Config
from early_late.data.run_data import Data
from early_late.models.trial import start_of
from early_late.store.identity import DATA_LAYOUT, OUR_SOURCE, START, Identity

OUR_PACKAGE = Path(__file__).resolve().parents[1]
# A run's identity covers our own code anyway, and its summary has the libraries' versions.
KNOWN_PACKAGES = ("early_late", "torch", "torchvision", "timm", "transformers")
# The parts of this package that have no say in a run's numbers.
NOT_DECIDING = (
    *("__init__.py", "base/console.py", "base/errors.py", "base/files.py", "cli/", "config/"),
    *("finished/", "integrations/", "launch/", "report/", "store/", "studies/"),
)
LOCAL_WEIGHTS_KEY = "pretrained_model_name_or_path"

_as_imported: dict[Path, str] = {}  # the hash of each of the user's files


def hashes_of(config: Config, data: Data, source_files: dict[str, list[Path]]) -> Identity:
    """All of a run's identity but its settings."""
    weight_files = [Path(config.model["checkpoint"])] if config.model.get("checkpoint") else []
    if folder := local_weights(config):
        weight_files += sorted(filter(Path.is_file, folder.glob("[!.]*")))
    return {
        "data": data.fingerprint,
        DATA_LAYOUT: data.layout,
        "model.checkpoint": "".join(map(_hash_of_file, weight_files)) or None,
        "model_source": None,
        **{key: _hashes_by_name(files) for key, files in source_files.items()},
        OUR_SOURCE: our_code(),
        START: start_of(config, data),
    }


def local_weights(config: Config) -> Path | None:
    """The folder that Transformers' from_pretrained reads, unless that is a name on the hub."""
    name = config.model.get(LOCAL_WEIGHTS_KEY)
    return Path(name).expanduser() if name and Path(name).expanduser().is_dir() else None


def _hash_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@cache
def our_code() -> dict[str, str]:
    names = sorted(f.relative_to(OUR_PACKAGE).as_posix() for f in OUR_PACKAGE.rglob("[!.]*.py"))
    deciding = [name for name in names if not name.startswith(NOT_DECIDING)]
    return {f"early_late/{name}": code_hash(OUR_PACKAGE / name) for name in deciding}


def _hashes_by_name(files: list[Path]) -> dict[str, str]:
    """The names start at the folder that holds all the files, so that moving it changes nothing."""
    root = os.path.commonpath([file.parent for file in files])
    return {file.relative_to(root).as_posix(): code_hash(file) for file in files}


def code_hash(file: Path) -> str:
    """Comments, docstrings and layout do not count."""
    return _hash_of(file.read_bytes())


@cache
def _hash_of(content: bytes) -> str:
    with suppress(SyntaxError, ValueError, RecursionError):  # a compiled extension, say
        content = ascii(_without_docstrings(ast.parse(content))).encode()
    return hashlib.sha256(content).hexdigest()[:12]


def _without_docstrings(node: Any) -> Any:
    """The syntax tree as lists. Empty fields and zeros are left out: new Pythons add some."""
    if isinstance(node, list):
        return [_without_docstrings(item) for item in node if not _is_bare_constant(item)]
    if isinstance(node, ast.Constant | ast.MatchSingleton):
        return [node.value]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if value)
    return [type(node).__name__, *((name, _without_docstrings(value)) for name, value in fields)]


def _is_bare_constant(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def source_files(config: Config, model: nn.Module) -> dict[str, list[Path]]:
    """The user's files behind each part, by that part's key in the identity."""
    layers = {parent for layer in model.modules() for parent in type(layer).__mro__}
    files = {"model_source": _files_of(list(nested_targets(config.model)), layers)}
    for name in PARTS:
        part = getattr(config, name)
        files[f"{name}.source"] = _files_of([part.target_path, *nested_targets(part.options)])
    return {key: paths for key, paths in files.items() if paths}


def _files_of(targets: list[str], layers: Iterable[type] = ()) -> list[Path]:
    """Refuses a file whose code is no longer the code that this process runs."""
    theirs = [target for target in targets if target.partition(".")[0] not in KNOWN_PACKAGES]
    if not theirs:
        return []
    files = _reachable_from([*theirs, *(layer.__module__ for layer in layers)])
    for modules in (list(_modules_along(target)) for target in theirs):
        if _is_installed(_file_of(modules[-1])):  # the user may have installed their own package
            files.add(_file_of(modules[0]))
            for folder in getattr(modules[0], "__path__", []):
                files.update(Path(folder).rglob("*.py"))
    files = set(filter(Path.is_file, files))
    imported_at = min(IMPORTED_AT[target] for target in targets)
    for file in files:
        if not imported_at < file.stat().st_mtime < time.time():
            _as_imported.setdefault(file, code_hash(file))
        if _as_imported.get(file) != code_hash(file):
            raise UserError(f"{file} was saved after it was imported. Start Python anew.")
    return sorted(files)


def _reachable_from(names: list[str]) -> set[Path]:
    """The user's files that these modules hold or import, directly or through others."""
    queue = [module for name in names for module in _modules_along(name)]
    found = set()
    while queue:
        module = queue.pop()
        file = _file_of(module)
        if file in found or not file.is_file() or _is_installed(file):
            continue
        found.add(file)
        for name in _imported_names(module):
            queue += _modules_along(name)
        for value in vars(module).values():  # this finds what importlib has loaded
            if inspect.isclass(value) or inspect.isfunction(value):
                queue += _modules_along(str(value.__module__))
            # Python adds a package's submodules to it whoever imports them, so they prove nothing.
            elif inspect.ismodule(value) and not value.__name__.startswith(f"{module.__name__}."):
                queue.append(value)
    return found


def _imported_names(module: ModuleType) -> Iterator[str]:
    """From its import statements, since one inside a function may first run late in training."""
    file = _file_of(module)
    place = module.__name__.split(".") + (["__init__"] if file.stem == "__init__" else [])
    with suppress(SyntaxError, ValueError):  # a compiled extension, say
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = place[: -node.level] + ([node.module] if node.module else [])
                yield from (".".join([*start, alias.name]) for alias in node.names)


def _modules_along(name: str) -> Iterator[ModuleType]:
    """For a.b.c, those of a, a.b and a.b.c that are modules. One that is not loaded stays empty."""
    parts, folders = name.split("."), sys.path
    for end, part in enumerate(parts, start=1):
        module = sys.modules.get(".".join(parts[:end]))
        if module is None:
            if (spec := PathFinder.find_spec(part, folders)) is None:
                return
            module = ModuleType(".".join(parts[:end]))
            vars(module).update(__file__=spec.origin, __path__=spec.submodule_search_locations)
        folders = vars(module).get("__path__") or []
        yield module


def _file_of(module: ModuleType) -> Path:
    return Path(vars(module).get("__file__") or "").resolve()


@cache
def _is_installed(path: Path) -> bool:
    """Part of Python, of an installed library or of early-late: not the user's own files."""
    in_library = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    others = (Path(sysconfig.get_path("stdlib")).resolve(), OUR_PACKAGE)
    return in_library or any(path.is_relative_to(folder) for folder in others)
