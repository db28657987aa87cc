"""The code, data, weights and start behind a run, so that an edit never reuses old results."""

import hashlib
import time
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from early_late.base.errors import UserError
from early_late.config.parts import IMPORTED_AT, nested_targets
from early_late.config.schema import PARTS, Config
from early_late.data.run_data import Data
from early_late.store.code import OUR_PACKAGE, code_hash, hashes_by_name, users_files
from early_late.store.identity import DATA_LAYOUT, OUR_SOURCE

LOCAL_WEIGHTS_KEY = "pretrained_model_name_or_path"
# The parts of this package that have no say in a run's numbers.
NOT_DECIDING = (
    *("__init__.py", "base/console.py", "base/errors.py", "base/files.py", "cli/", "config/"),
    *("finished/", "integrations/", "launch/", "report/", "store/", "studies/"),
)

_as_imported: dict[Path, str] = {}  # the hash of each of the user's files


def source_files(config: Config, model: nn.Module) -> dict[str, list[Path]]:
    """The user's files behind each part, by that part's key in the identity."""
    files = {"model_source": _files_of(list(nested_targets(config.model)), model)}
    for name in PARTS:
        part = getattr(config, name)
        files[f"{name}.source"] = _files_of([part.target_path, *nested_targets(part.options)])
    return {key: paths for key, paths in files.items() if paths}


def _files_of(targets: list[str], model: nn.Module | None = None) -> list[Path]:
    """Refuses a file whose code is no longer the code that this process runs."""
    files = users_files(targets, model)
    for file in files:
        imported_at = min(IMPORTED_AT[target] for target in targets)
        if not imported_at < file.stat().st_mtime < time.time():
            _as_imported.setdefault(file, code_hash(file))
        if _as_imported.get(file) != code_hash(file):
            raise UserError(f"{file} was saved after it was imported. Run the command again.")
    return files


def hashes_of(config: Config, data: Data, files: dict[str, list[Path]]) -> dict[str, Any]:
    weight_files = [Path(config.model["checkpoint"])] if config.model.get("checkpoint") else []
    if folder := local_weights(config):
        weight_files += sorted(filter(Path.is_file, folder.glob("[!.]*")))
    weights = "".join(map(_hash_of_file, weight_files)) or None
    return {
        "data": data.fingerprint,
        DATA_LAYOUT: data.layout,
        "model.checkpoint": weights,
        "model_source": None,
        **{key: hashes_by_name(paths) for key, paths in files.items()},
        OUR_SOURCE: our_code(),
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
    files = {
        file.relative_to(OUR_PACKAGE).as_posix(): file for file in OUR_PACKAGE.rglob("[!.]*.py")
    }
    deciding = sorted(name for name in files if not name.startswith(NOT_DECIDING))
    return {f"early_late/{name}": code_hash(files[name]) for name in deciding}
