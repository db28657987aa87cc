"""The datasets that conf/dataset names: a function for each, and the keys that it reads."""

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
SPLIT_KEYS = ("test_fraction", "split", "allow_copies")
IMAGE_KEYS = ("image_size", "channels", "crop_fraction", "stream", "paper_augmentation", "workers")
COLUMN_KEYS = ("target", "features", "exclude", "categorical", "group", "match_case")
FORMAT_KEYS = ("separator", "decimal", "thousands", "skip_rows", "encoding", "header", "missing")
LABELLED_TEXT = 'To classify texts, see "Labelled text" in docs/tasks.md.'
# Besides the keys that every dataset reads. Any other is refused, and left out of a run's identity.
KEYS_READ = {
    "folder": ("root", *IMAGE_KEYS, *SPLIT_KEYS),
    "imagenet": ("root", *IMAGE_KEYS, *SPLIT_KEYS),
    "table": ("path", "test_path", *COLUMN_KEYS, *FORMAT_KEYS, *SPLIT_KEYS),
    "arrays": ("path", "group", *SPLIT_KEYS),
    "text": ("path", "context", "test_fraction", "allow_copies"),
}


def path_of(name: str) -> Path:
    """The file or folder that a key names. After `package:`, it is one that we ship."""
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
    """Import the other loaders on demand, so that the default run need not wait for pandas."""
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
            parts = [kind(cache, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError, ValueError, TypeError) as error:
        files, folder = getattr(kind, "url", ""), cache
        if hasattr(kind, "resources"):
            files = f"{', '.join(file for file, _ in kind.resources)} from {kind.mirrors[0]}"
            folder = cache / name / "raw"
        raise UserError(
            f"Could not download or read {name}: {first_line(error)}\n"
            f"Put {files} into {folder}, and delete any damaged files of {name} there."
        ) from error
    splits = []
    for part in parts:
        images = np.asarray(part.data)
        images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
        splits.append(_split(images, np.asarray(part.targets), part.classes))
    return Source(splits[0], splits[1])


def _split(images: np.ndarray, labels: np.ndarray, classes: list[str]) -> TensorSplit:
    inputs = torch.from_numpy(np.ascontiguousarray(images))
    return TensorSplit(
        inputs=inputs, targets=labels.astype(np.int64), classes=classes, shape=images.shape[1:]
    )
