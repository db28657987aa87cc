"""The datasets that conf/dataset names: each is the function of that name."""

import contextlib
import io
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from early_late.base.errors import UserError, first_line
from early_late.base.files import make_folder
from early_late.data.splits import Source, TensorSplit

FILES = Path(__file__).parent / "files"
IN_OTHER_FILES = {
    "folder": "images.folder",
    "imagenet": "images.folder",
    "table": "tables.table",
    "arrays": "arrays",
    "text": "text",
}


def path_of(name: str) -> Path:
    """A `package:` path is one of the files that we ship."""
    if name.startswith("package:"):
        return FILES / name.removeprefix("package:")
    return Path(name).expanduser()


def holds_our_results(file_names: list[str]) -> bool:
    """Whether the folder with these files is a run, a study or a report, and so no data."""
    return any(
        name in ("identity.json", "sweep.json") or name.startswith(".early-late")
        for name in file_names
    )


def fashion14() -> Source:
    with np.load(FILES / "fashion14.npz") as arrays:
        train, test = (
            _split(arrays[f"{part}_images"], arrays[f"{part}_labels"], arrays["classes"].tolist())
            for part in ("train", "test")
        )
    return Source(train, test)


def mnist(cache: str) -> Source:
    return _from_torchvision("MNIST", cache)


def fashion_mnist(cache: str) -> Source:
    return _from_torchvision("FashionMNIST", cache)


def cifar10(cache: str) -> Source:
    return _from_torchvision("CIFAR10", cache)


def cifar100(cache: str) -> Source:
    return _from_torchvision("CIFAR100", cache)


def __getattr__(name: str) -> Any:
    """The rest have files of their own, whose imports the default run need not wait for."""
    if name not in IN_OTHER_FILES:
        raise AttributeError(name)
    return import_module(f"early_late.data.{IN_OTHER_FILES[name]}").load


def _from_torchvision(name: str, cache_folder: str) -> Source:
    from torchvision import datasets

    kind, cache = getattr(datasets, name), Path(cache_folder).expanduser()
    make_folder(cache, "dataset.cache")
    try:
        # torchvision narrates every mirror that it tries.
        with FileLock(cache / f"{name}.lock"), contextlib.redirect_stdout(io.StringIO()):
            parts = [_downloaded(kind, cache, train) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Could not download {name}: {first_line(error)}\n{_by_hand(kind, cache)}"
        ) from error
    splits = []
    for part in parts:
        images = np.asarray(part.data)
        images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
        splits.append(_split(images, np.asarray(part.targets), part.classes))
    return Source(splits[0], splits[1])


def _downloaded(kind: Any, cache: Path, train: bool) -> Any:
    try:
        return kind(cache, train=train, download=True)
    except (RuntimeError, ValueError, TypeError):
        # torchvision checks MNIST's archives, but trusts what it has unpacked from them.
        archives = list((cache / kind.__name__ / "raw").glob("*.gz"))
        if not archives:
            raise
        for archive in archives:
            archive.with_suffix("").unlink(missing_ok=True)
        return kind(cache, train=train, download=True)


def _by_hand(kind: Any, cache: Path) -> str:
    if hasattr(kind, "resources"):
        names = ", ".join(name for name, _ in kind.resources)
        return f"Put {names} from {kind.mirrors[0]} into {cache / kind.__name__ / 'raw'}."
    return f"Put {kind.url} into {cache}."


def _split(images: np.ndarray, labels: np.ndarray, classes: list[str]) -> TensorSplit:
    inputs = torch.from_numpy(np.ascontiguousarray(images))
    return TensorSplit(
        inputs=inputs, targets=labels.astype(np.int64), classes=classes, shape=images.shape[1:]
    )
