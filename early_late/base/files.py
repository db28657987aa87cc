"""Writing files so that a crash or a full disk never leaves half of one."""

import hashlib
import io
import json
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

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


def write_json(path: Path, content: Any) -> None:
    write_text(path, as_json(content))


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


def hash_of_texts(paths: Iterable[Path]) -> str:
    """Reading as text evens out line ends between machines."""
    texts = [path.read_text(encoding="latin-1") for path in paths]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


class _ForgivingPipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def outlasting_its_reader(stream: TextIO) -> TextIO:
    """The same stream, except that printing after `| head` has ended no longer stops the work."""
    if stream is None or stream.isatty():
        return stream
    raw = _ForgivingPipe(stream.fileno(), "w", closefd=False)
    buffer = io.BufferedWriter(raw)
    return io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)


def import_from_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
