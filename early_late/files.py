"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from early_late.errors import UserError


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


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or delete it.") from error


def make_folder(path: Path, key: str = "output_dir") -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {path}: {error.strerror}. Choose another {key}.") from error
    if not os.access(path, os.W_OK):
        raise UserError(f"Cannot write to {path}. Choose another {key}.")


def output_path(typed: str | None, default_name: str = "") -> Path:
    return Path(typed).expanduser().absolute() if typed else Path.cwd() / "outputs" / default_name


def refuse_to_replace_results(folder: Path, figure: str) -> None:
    """For a folder that no sweep or report has used, where such files must be someone else's."""
    figures = (figure, "comparison", "curves", "gradients")
    names = [f"{stem}.{suffix}" for stem in figures for suffix in ("png", "pdf")]
    for name in ("results.csv", "table.md", "table.tex", "report.html", "verdict.json", *names):
        if (folder / name).exists():
            raise UserError(f"{folder} holds other results ({name}). Choose another output_dir.")
