"""Which folders of an image set are its splits and its classes, and which files its images."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from early_late.base.errors import UserError, listed
from early_late.data.datasets import holds_our_results

SPLIT_NAMES = {
    "train": re.compile(r"(?i)(train|training)([ _-]?(set|data|images))?"),
    "validation": re.compile(r"(?i)(val|valid|validation)([ _-]?(set|data|images))?"),
    "test": re.compile(r"(?i)(test|testing)([ _-]?(set|data|images))?"),
}
# Includes photo formats that Pillow may not read: refusing those beats skipping them.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


def split_folders(root: Path, cache: Path) -> dict[str, Path]:
    """The folder of each split. Folders that only look like splits are refused."""
    root = _unwrapped(root, cache)
    children = _data_folders(root, cache)
    if named := _named_splits(root, children):
        return {split: _unwrapped(folder, cache) for split, folder in named.items()}
    inner = [set(subfolders(path)) for path in children.values()]
    if len(inner) > 1 and len(inner[0]) > 1 and all(names == inner[0] for names in inner):
        raise UserError(
            f"The folders in {root} ({listed(list(children), 3)}) have the same subfolders. "
            "If they are splits, name them train, val and test; if classes, move them to train/."
        )
    return {"train": root}  # where a folder called train holds pictures of trains


def _named_splits(root: Path, children: dict[str, Path]) -> dict[str, Path]:
    """Empty if the folders are classes."""
    found, affixes = {}, set()
    for split, spellings in SPLIT_NAMES.items():
        exact = [name for name in children if spellings.fullmatch(name)]
        names = exact or [name for name in children if any(map(spellings.fullmatch, _words(name)))]
        if len(names) > 1 and all(subfolders(children[name]) for name in names):
            raise UserError(f"{root} has both {names[0]}/ and {names[1]}/. Move one away.")
        if names:
            found[split] = children[names[0]]
            others = [word for word in _words(names[0]) if not spellings.fullmatch(word)]
            affixes.add(() if exact else tuple(others))
    nested = [path for path in found.values() if subfolders(path)]
    if "train" in found:
        is_exact = SPLIT_NAMES["train"].fullmatch(found["train"].name)
        # As in seg_train and seg_test, and not as in freight_train and test_tube.
        named_alike = len(found) > 1 and len(affixes) == 1
        if named_alike or (found["train"] in nested and (is_exact or len(nested) > 1)):
            return found
    if nested:
        raise UserError(
            f"{root} has {nested[0].name}/, which looks like a split, but no train/. If it holds "
            f"the classes, use dataset.root={nested[0]}; if it is one, move the classes to train/."
        )
    return {}


def _unwrapped(folder: Path, cache: Path) -> Path:
    """Descend through folders that hold only one other, as unpacked archives do."""
    children = list(_data_folders(folder, cache).values())
    if len(children) != 1 or folder.resolve().is_relative_to(children[0].resolve()):
        return folder
    [child] = children
    return _unwrapped(child, cache) if child.name == folder.name or subfolders(child) else folder


def is_flat(folder: Path) -> bool:
    """Whether a split has no class folders. Tiny ImageNet keeps its images in val/images/."""
    return subfolders(folder).keys() <= {"images"}


def class_folders(folder: Path, train: Path, cache: Path) -> dict[str, Path]:
    """The folder of each class in a split, which must have the classes of the training split."""
    classes = _data_folders(folder, cache)
    if folder == train and len(classes) < 2:
        raise UserError(f"{folder} needs one folder for each class, and has {len(classes)}.")
    if differing := classes.keys() ^ _data_folders(train, cache).keys():
        raise UserError(
            f"{min(differing)!r} is in only one of {train} and {folder}. "
            "Every split needs the same class folders, spelled alike."
        )
    return classes


def files_in(folder: Path) -> Iterator[str]:
    """The visible files at any depth, but for our results."""
    # A link may lead to a folder that we have seen, or to one that holds this folder.
    above = folder.parent.resolve()
    visited = {above, *above.parents, *folder.resolve().parents}
    for parent, children, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        if real in visited or holds_our_results(names):
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(filter(is_visible, children))
        yield from (f"{parent}{os.sep}{name}" for name in names if is_visible(name))


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def subfolders(folder: Path) -> dict[str, Path]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if is_visible(entry.name) and entry.is_dir()]
    # macOS and Linux spell accents differently.
    return dict(sorted((unicodedata.normalize("NFC", name), folder / name) for name in names))


def _data_folders(folder: Path, cache: Path) -> dict[str, Path]:
    return {name: path for name, path in subfolders(folder).items() if not _is_ours(path, cache)}


def _is_ours(folder: Path, cache: Path) -> bool:
    """Whether it is there for our results or our cache."""
    has_images = any(map(is_image, files_in(folder)))
    results = (holds_our_results(names) for _, _, names in os.walk(folder))
    if folder.name == "outputs":
        return not has_images or any(results)
    return not has_images and (cache.resolve().is_relative_to(folder.resolve()) or any(results))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]
