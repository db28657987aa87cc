"""checkpoint.pt: tensors and plain values only, so that opening it runs no code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from early_late.errors import UserError
from early_late.files import replacing
from early_late.runs.folder import FORMAT_VERSION, check_version


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch's own writer hides a full disk behind an assertion
    torch.save({"format_version": FORMAT_VERSION} | content, buffer)
    with replacing(path) as file:
        file.write(buffer.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Restore it, or delete the folder and train again.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:  # torch.load ignores the checksums
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.PickleError, RuntimeError, EOFError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values. "
            "Restore it from a copy, or delete the run's folder to train again."
        ) from error
    check_version(content, path)
    return content
