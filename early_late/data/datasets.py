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
from early_late.config.schema import DatasetConfig
from early_late.data.splits import Source, TensorSplit

FILES = Path(__file__).parent / "files"
IN_SUBFOLDERS = {"folder": "images.folder", "imagenet": "images.folder", "table": "tables.table"}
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


def path_of(name: str | None, key: str = "dataset.path") -> Path:
    """The file or folder that a key names. After `package:`, it is one that we ship."""
    if not name:
        raise UserError(f"This dataset needs {key}, the path of your data.")
    shipped = FILES / name.removeprefix("package:")
    path = shipped if name.startswith("package:") else Path(name).expanduser()
    if not path.exists():
        raise UserError(f"{key}: {path} does not exist.")
    return path


def holds_our_results(file_names: list[str]) -> bool:
    """Whether the folder with these files is a run, a study or a report, and so no data."""
    has_record = "identity.json" in file_names or "sweep.json" in file_names
    return has_record or any(name.startswith(".early-late") for name in file_names)


def fashion14() -> Source:
    with np.load(FILES / "fashion14.npz") as arrays:
        classes = arrays["classes"].tolist()
        train = _split(arrays["train_images"], arrays["train_labels"], classes)
        return Source(train, _split(arrays["test_images"], arrays["test_labels"], classes))


def __getattr__(name: str) -> Any:
    """Import the other loaders on demand, so that the default run need not wait for pandas."""
    if name not in KEYS_READ:
        raise AttributeError(name)
    return import_module(f"early_late.data.{IN_SUBFOLDERS.get(name, name)}").load


def _from_torchvision(config: DatasetConfig) -> Source:
    from torchvision import datasets

    name = config.name.upper().replace("FASHION_", "Fashion")
    kind, cache = getattr(datasets, name), Path(config.cache).expanduser()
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


mnist = fashion_mnist = cifar10 = cifar100 = _from_torchvision


def _split(images: np.ndarray, labels: np.ndarray, classes: list[str]) -> TensorSplit:
    inputs = torch.from_numpy(np.ascontiguousarray(images))
    return TensorSplit(inputs=inputs, targets=labels.astype(np.int64), classes=classes)
