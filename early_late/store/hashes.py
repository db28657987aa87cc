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
    """The syntax tree as lists. Empty fields are left out, since new Pythons add some."""
    if isinstance(node, list):
        return [_without_docstrings(item) for item in node if not _is_bare_constant(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
    return [type(node).__name__, *((name, _without_docstrings(value)) for name, value in fields)]


def _is_bare_constant(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def source_files(config: Config, model: nn.Module) -> dict[str, list[Path]]:
    """The user's files behind each part, by that part's key in the identity."""
    files = {"model_source": _files_of(list(nested_targets(config.model)), model)}
    for name in PARTS:
        part = getattr(config, name)
        files[f"{name}.source"] = _files_of([part.target_path, *nested_targets(part.options)])
    return {key: paths for key, paths in files.items() if paths}


def _files_of(targets: list[str], model: nn.Module | None = None) -> list[Path]:
    """Refuses a file whose code is no longer the code that this process runs."""
    files = _users_files(targets, model)
    for file in files:
        imported_at = min(IMPORTED_AT[target] for target in targets)
        if not imported_at < file.stat().st_mtime < time.time():
            _as_imported.setdefault(file, code_hash(file))
        if _as_imported.get(file) != code_hash(file):
            raise UserError(f"{file} was saved after it was imported. Run the command again.")
    return files


def _users_files(targets: list[str], model: nn.Module | None) -> list[Path]:
    """The files of the targets and of the model's layers, and all the user's code that they use."""
    theirs = [target for target in targets if target.partition(".")[0] not in KNOWN_PACKAGES]
    if not theirs:
        return []
    layers = [] if model is None else model.modules()
    classes = {parent for layer in layers for parent in type(layer).__mro__}
    files = _follow([*map(_module_of, theirs), *_modules_defining(classes)])
    for target in theirs:
        if _is_installed(_file_of(_module_of(target))):
            # The user may have installed their own package. Following its imports would take long.
            package = sys.modules[target.partition(".")[0]]
            files.add(_file_of(package))
            for folder in getattr(package, "__path__", []):
                files.update(Path(folder).rglob("*.py"))
    return sorted(filter(Path.is_file, files))


def _follow(modules: list[ModuleType]) -> set[Path]:
    """Import statements show what functions will load later; loaded modules show the rest."""
    folders = [Path(folder).resolve() for folder in sys.path]
    folders = [folder for folder in folders if not _is_installed(folder)]
    loaded = {_file_of(module): module for module in modules}
    found, queue = set(), list(loaded)
    while queue:
        file = queue.pop()
        if file in found or not file.is_file() or _is_installed(file):
            continue
        found.add(file)
        queue += _imported_files(file, folders)
        used = [sys.modules[name] for name in _imported_names(file) if name in sys.modules]
        if file in loaded:
            used += _modules_in_namespace(loaded[file])
        loaded |= {_file_of(module): module for module in used}
        queue += map(_file_of, used)
    return found


def _imported_names(file: Path) -> Iterator[str]:
    """Dotted names, with their parents. Those of relative imports start with their dots."""
    if file.suffix != ".py":  # a compiled extension
        return
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # then the model never loads it
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            dots, start = "", []
        elif isinstance(node, ast.ImportFrom):
            dots, start = "." * node.level, node.module.split(".") if node.module else []
        else:
            continue
        for alias in node.names:
            parts = [*start, *alias.name.split(".")]
            yield from (dots + ".".join(parts[: end + 1]) for end in range(len(parts)))


def _imported_files(file: Path, folders: list[Path]) -> Iterator[Path]:
    for name in _imported_names(file):
        parts = name.lstrip(".").split(".")
        level = len(name) - len(name.lstrip("."))
        for folder in file.parents[level - 1 : level] if level else folders:
            path = folder.joinpath(*parts)
            for candidate in (path.with_suffix(".py"), path / "__init__.py"):
                if candidate.is_file() and not _is_installed(candidate):
                    yield candidate.resolve()


def _modules_in_namespace(module: ModuleType) -> Iterator[ModuleType]:
    """This finds what importlib loaded, by a name or from a path."""
    values = list(vars(module).values())
    for value in filter(inspect.ismodule, values):
        # Python adds a package's submodules to it whoever imports them, so they prove nothing.
        if not value.__name__.startswith(f"{module.__name__}."):
            yield value
    yield from _modules_defining(v for v in values if inspect.isclass(v) or inspect.isfunction(v))


def _modules_defining(definitions: Iterable[object]) -> Iterator[ModuleType]:
    names = {definition.__module__ for definition in definitions}
    return (sys.modules[name] for name in names if name in sys.modules)


def _module_of(target: str) -> ModuleType:
    """The target may also be a method of a class, such as from_pretrained."""
    name = target.rpartition(".")[0]
    return sys.modules[name] if name in sys.modules else _module_of(name)


def _file_of(module: ModuleType) -> Path:
    return Path(vars(module).get("__file__") or "").resolve()


@cache
def _is_installed(path: Path) -> bool:
    """Part of Python, of an installed library or of early-late: not the user's own files."""
    in_library = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    others = (Path(sysconfig.get_path("stdlib")).resolve(), OUR_PACKAGE)
    return in_library or any(path.is_relative_to(folder) for folder in others)
