"""Images in class folders, with or without train, val and test splits."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from early_late.base.errors import UserError, listed
from early_late.config.dataset_keys import DatasetConfig
from early_late.data.holding_out import cut_up, source_from
from early_late.data.images import cache as image_cache
from early_late.data.images.decoding import FileSplit
from early_late.data.images.layout import Classes, Layout
from early_late.data.splits import Source

MAX_DECODED_BYTES = 1 << 30  # larger sets are streamed


def load(config: DatasetConfig) -> Source:
    if not config.root:
        raise UserError("This dataset needs dataset.root=FOLDER.")
    root = Path(config.root).expanduser()
    if not root.is_dir():
        raise UserError(f"dataset.root={root} is not a folder.")
    layout = Layout(Path(config.cache).expanduser())
    folders = layout.splits_in(root)
    scanned = {name: _scan(classes, layout, config) for name, classes in folders.items()}

    files = _joined(list(scanned.values()))
    files.pixel_range = image_cache.pixel_range(files)
    stream = config.stream
    if stream is None:
        stream = config.paper_augmentation or is_large(files)
    examples = image_cache.checked(files) if stream else image_cache.decoded(files)
    rows = cut_up(np.arange(len(files)), scanned)
    splits = {name: examples.subset(rows[name]) for name in scanned}
    return source_from(
        splits,
        config,
        notes=_notes(layout, files),
        encoding=files.encoding(),
        objections=layout.objections,
    )


def is_large(*splits: FileSplit) -> bool:
    return sum(len(files) * int(np.prod(files.shape)) for files in splits) > MAX_DECODED_BYTES


def files_of(images: dict[str, list[str]], config: DatasetConfig) -> FileSplit:
    """A split of these files, given as the paths of each class."""
    paths = [path for of_class in images.values() for path in of_class]
    digests, is_sampled = image_cache.digests(paths)
    return FileSplit(
        config=config,
        paths=np.array([os.fsencode(path) for path in paths]),
        digests=digests,
        is_sampled=is_sampled,
        targets=np.repeat(np.arange(len(images)), list(map(len, images.values()))),
        classes=list(images),
        shape=cast(tuple[int, ...], (config.channels, config.image_size, config.image_size)),
    )


def _scan(classes: Classes, layout: Layout, config: DatasetConfig) -> FileSplit:
    images = {name: layout.images_in(folder) for name, folder in classes.items()}
    if config.split == "ordered":
        images = {name: sorted(paths, key=_by_number) for name, paths in images.items()}
    files = files_of(images, config)
    if config.split == "ordered":  # the classes take turns, so that the end holds the end of each
        places = [np.arange(1, len(paths) + 1) / len(paths) for paths in images.values()]
        return files.subset(np.argsort(np.concatenate(places), kind="stable"))
    if config.split == "group":
        files.groups = np.array([_group(p, classes[name]) for name in images for p in images[name]])
    return files


def _by_number(path: str) -> str:
    """Sorts frame2 before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path)


def _group(path: str, class_folder: Path) -> str:
    subfolder, *rest = Path(path).relative_to(class_folder).parts
    if not rest:
        raise UserError(
            f"dataset.split=group needs a subfolder for each group within a class, and {path} "
            "lies in none. Move it into one."
        )
    return subfolder


def _joined(splits: list[FileSplit]) -> FileSplit:
    entries: dict[str, Any] = {
        name: np.concatenate([getattr(split, name) for split in splits])
        for name in (*FileSplit.per_example, "groups")
        if getattr(splits[0], name) is not None
    }
    return replace(splits[0], is_sampled=any(split.is_sampled for split in splits), **entries)


def _notes(layout: Layout, files: FileSplit) -> list[str]:
    notes = []
    if layout.strays:
        notes.append(f"Skipped {len(layout.strays):,} other files, such as {layout.strays[0]}.")
    if layout.unused:
        notes.append(f"Not used: {', '.join(sorted(layout.unused))}.")
    if files.pixel_range:
        low, high = files.pixel_range
        notes.append(f"Pixels of more than 8 bits are scaled to 8, from {low:g} to {high:g}.")
    return [*notes, f"Classes: {listed(files.classes, 8)}"]
