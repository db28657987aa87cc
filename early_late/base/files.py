"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from early_late.base.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. What was saved before is intact; "
            "make room or fix the permissions, and run the command again."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def as_json(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def make_folder(path: Path, key: str = "output_dir") -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {path}: {error.strerror}. Choose another {key}.") from error
    if not os.access(path, os.W_OK):
        raise UserError(f"Cannot write to {path}. Choose another {key}.")


def output_path(given: str | None, default_name: str = "") -> Path:
    return Path(given).expanduser().absolute() if given else Path.cwd() / "outputs" / default_name


def import_from_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
