"""Images in class folders, and the passes over them before training, which are cached on disk."""

import copy
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from early_late.base.errors import UserError, listed
from early_late.base.files import make_folder, replacing
from early_late.config.schema import DatasetConfig
from early_late.data.datasets import KEYS_READ, path_of
from early_late.data.holding_out import cut_up, keys_of, source_from
from early_late.data.images import decoding, layout
from early_late.data.images.decoding import FileSplit
from early_late.data.splits import MAX_COORDINATES, Source, Split, TensorSplit, as_points

MAX_DECODED_BYTES = 1 << 30  # larger sets are streamed
MAX_READ_BYTES = 2 << 30  # of a larger set, only a sample is read before training


# The splits and details of each large folder that this command has opened, by its keys. Workers
# and ranks are handed these, since opening a million files takes a minute.
opened_folders: dict[str, tuple[dict[str, Split], dict[str, Any]]] = {}


def load(config: DatasetConfig) -> Source:
    key = repr([getattr(config, name) for name in KEYS_READ[config.name]])
    splits, details = opened_folders.get(key) or _open(config)
    if isinstance(splits["train"], FileSplit) and splits["train"].is_sampled:
        opened_folders[key] = splits, details
    return source_from(splits, config, **copy.deepcopy(details))


def _open(config: DatasetConfig) -> tuple[dict[str, Split], dict[str, Any]]:
    root, cache = path_of(config.root, "dataset.root"), Path(config.cache).expanduser()
    folders = layout.split_folders(root, cache)
    notes: list[str] = []
    scanned, objections = {}, []
    for split, folder in folders.items():
        if split == "train" or not layout.is_flat(folder):
            classes = layout.class_folders(folder, folders["train"], cache)
            scanned[split] = _scan(classes, config, notes)
        elif split == "validation" and any(map(layout.is_image, layout.files_in(folder))):
            objections.append(
                f"The images in {folder} are not sorted by class, so they cannot be scored.\n"
                "Move each into a folder named as its class is in train/. ImageNet lists the "
                "classes in its devkit, and Tiny ImageNet in val_annotations.txt."
            )
    if list(folders.values()) != [root]:
        used = [f"{split} is {os.path.relpath(folders[split], root)}/" for split in scanned]
        notes.append(f"Of the folders in {root.name}, {', '.join(used)}. No other is used.")
    files = _joined(list(scanned.values()))
    notes.append(f"Classes: {listed(files.classes, 8)}")
    if wide := _cached(files, "range", lambda: _pixel_range(files)).tolist():
        files.pixel_range = wide[0], wide[1]
        notes.append(f"Pixels of more than 8 bits are scaled, from {wide[0]:g} to {wide[1]:g}.")
    examples = _checked(files) if is_streamed(config, len(files)) else decoded(files)
    rows = cut_up(np.arange(len(files)), scanned)
    splits: dict[str, Split] = {split: examples.subset(rows[split]) for split in scanned}
    return splits, {"notes": notes, "encoding": files.encoding, "objections": objections}


def is_streamed(config: DatasetConfig, images: int) -> bool:
    size = images * cast(int, config.channels) * cast(int, config.image_size) ** 2
    by_default = bool(config.paper_augmentation) or size > MAX_DECODED_BYTES
    return by_default if config.stream is None else config.stream


def files_of(images: dict[str, list[str]], config: DatasetConfig) -> FileSplit:
    """A split of these files, given as the paths of each class."""
    paths = [path for of_class in images.values() for path in of_class]
    stride = _stride(paths)
    contents = (  # a file outside the sample counts by its name and size
        os.fsencode(f"{path.name} {path.stat().st_size}") if index % stride else path.read_bytes()
        for index, path in enumerate(map(Path, paths))
    )
    return FileSplit(
        config=config,
        paths=np.array([os.fsencode(path) for path in paths]),
        digests=keys_of(contents),
        is_sampled=stride > 1,
        targets=np.repeat(np.arange(len(images)), list(map(len, images.values()))),
        classes=list(images),
        shape=cast(tuple[int, ...], (config.channels, config.image_size, config.image_size)),
    )


def decoded(files: FileSplit) -> TensorSplit:
    image = np.dtype((np.uint8, files.shape))
    images = _cached(files, "pixels", lambda: np.fromiter(_each_image(files), image, len(files)))
    return TensorSplit(
        inputs=torch.from_numpy(images),
        targets=files.targets,
        classes=files.classes,
        copies=keys_of(x.tobytes() for x in images),
        groups=files.groups,
        is_sampled=files.is_sampled,
    )


def _checked(files: FileSplit) -> FileSplit:
    """Find unreadable images and copies by decoding every file. In a large set, compare bytes."""
    if _stride(files.paths) > 1:
        if files.config.allow_copies:
            return replace(files, is_sampled=True)
        contents = (files.path(index).read_bytes() for index in range(len(files)))
        keys = _cached(files, "keys", lambda: keys_of(contents))
        return replace(files, is_sampled=True, copies=keys)
    rows = ((keys_of([x.tobytes()])[0], as_points(x[None])[0]) for x in _each_image(files))
    columns = [("key", "u8"), ("pixels", "u1", (min(math.prod(files.shape), MAX_COORDINATES),))]
    found = _cached(files, "points", lambda: np.fromiter(rows, columns))
    return replace(files, copies=found["key"], pixels=found["pixels"])


def _scan(classes: dict[str, Path], config: DatasetConfig, notes: list[str]) -> FileSplit:
    images, strays = {}, []
    for name, folder in classes.items():
        found = sorted(layout.files_in(folder))
        images[name] = [path for path in found if layout.is_image(path)]
        strays += [path for path in found if not layout.is_image(path)]
        if not images[name]:
            raise UserError(f"The class {name!r} has no images: fill or remove {folder}.")
        if config.split == "ordered":  # frame2 comes before frame10
            images[name].sort(key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path))
    if strays:
        notes.append(f"Skipped {len(strays):,} other files, such as {strays[0]}.")
    files = files_of(images, config)
    if config.split == "ordered":  # the classes take turns, so that the end holds the end of each
        places = [np.arange(1, len(paths) + 1) / len(paths) for paths in images.values()]
        return files.subset(np.argsort(np.concatenate(places), kind="stable"))
    if config.split == "group":
        files.groups = np.array([_group(p, classes[name]) for name in images for p in images[name]])
    return files


def _group(path: str, class_folder: Path) -> str:
    subfolder, *rest = Path(path).relative_to(class_folder).parts
    if not rest:
        raise UserError(f"dataset.split=group needs a subfolder a group. Move {path} into one.")
    return subfolder


def _joined(splits: list[FileSplit]) -> FileSplit:
    names = [n for n in (*FileSplit.per_example, "groups") if getattr(splits[0], n) is not None]
    joined: dict[str, Any] = {n: np.concatenate([getattr(s, n) for s in splits]) for n in names}
    return replace(splits[0], is_sampled=any(split.is_sampled for split in splits), **joined)


def _pixel_range(files: FileSplit) -> np.ndarray:
    """What becomes black and what white, in images of more than 8 bits. Empty if there are none."""
    sample = range(0, len(files), _stride(files.paths))
    ranges = [decoding.range_of_wide_pixels(files.path(index)) for index in sample]
    wide = np.array([found for found in ranges if found])
    if not len(wide):
        return wide
    low, high = wide.min(), wide.max()
    if len(wide) < len(ranges) and low >= 0:  # they must match the 8-bit images beside them
        return np.array([0.0, next(peak for peak in (1, 255, 65535, high) if high <= peak)])
    return np.array([low, high if high > low else low + 1])


def _cached(files: FileSplit, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    folder = Path(files.config.cache).expanduser() / "folders"
    make_folder(folder, "dataset.cache")
    code = [Path(path).read_bytes() for path in (__file__, decoding.__file__)]
    # The fingerprint may have skipped an edited file; its time of change gives it away.
    changed = sum(stat.st_mtime_ns for stat in map(os.stat, files.paths))
    [key] = keys_of([repr((files.encoding, code, changed)).encode()])
    path = folder / f"{files.fingerprint()[:32]}-{key}-{name}.npy"
    with suppress(OSError, ValueError, EOFError):  # it is missing, or cut off
        return np.load(path)
    result = compute()
    with replacing(path) as file:
        np.save(file, result)
    return result


def _stride(paths: Iterable[str]) -> int:
    """Every nth of these files is read before training."""
    return 1 + sum(map(os.path.getsize, paths)) // MAX_READ_BYTES


def _each_image(files: FileSplit) -> Iterator[np.ndarray]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for part in np.array_split(range(len(files)), 1 + len(files) // 256):  # a short queue
            yield from (image.numpy() for image in pool.map(files.plain, part))
