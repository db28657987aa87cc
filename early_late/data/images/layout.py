"""Which folders of an image set are its splits and its classes, and which files its images."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

from early_late.base.errors import UserError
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
Classes = dict[str, Path]  # each with its folder


@dataclass
class Layout:
    cache: Path  # which may lie among the data
    unused: set[str] = field(default_factory=set)  # folders, each with the reason
    objections: list[str] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)  # files that are no images

    def splits_in(self, root: Path) -> dict[str, Classes]:
        root = self._unwrapped(root)
        children = self._data_folders(root)
        folders = _named_splits(root, children)
        if not folders:
            _refuse_unnamed_splits(root, children)
            folders = {"train": root}  # where a folder called train holds pictures of trains
        else:
            others = [name for name, path in children.items() if path not in folders.values()]
            self.unused |= {f"{name}/ (no train, val or test)" for name in others}
        splits = {}
        for split, folder in folders.items():
            inner = self._unwrapped(folder)
            classes = self._data_folders(inner)
            # Tiny ImageNet keeps them in val/images/.
            is_flat = not classes or (list(classes) == ["images"] and split != "train")
            if split == "validation" and is_flat and any(map(is_image, map(str, inner.rglob("*")))):
                self.objections.append(
                    f"The images in {folder} are not sorted by class, so they cannot be scored.\n"
                    "Move each into a folder named as its class is in train/. ImageNet lists the "
                    "classes in its devkit, and Tiny ImageNet in val_annotations.txt."
                )
            if not is_flat or split == "train":
                splits[split], folders[split] = classes, inner
                self.strays += [p for p in inner.iterdir() if is_visible(p.name) and p.is_file()]
            else:
                self.unused.add(f"{folder.name}/ (no class folders)")
        _check_classes(splits, folders)
        return splits

    def images_in(self, class_folder: Path) -> list[str]:
        found = []
        # A link may lead to a folder that we have seen, or to one that holds this class.
        above = class_folder.parent.resolve()
        visited = {above, *above.parents, *class_folder.resolve().parents}
        for parent, children, names in os.walk(class_folder, followlinks=True):
            real = Path(parent).resolve()
            if real in visited or holds_our_results(names):
                children.clear()
                continue
            visited.add(real)
            children[:] = sorted(filter(is_visible, children))
            for name in filter(is_visible, names):
                if is_image(name):
                    found.append(f"{parent}{os.sep}{name}")
                else:
                    self.strays.append(Path(parent, name))
        if not found:
            raise UserError(
                f"The class {class_folder.name!r} has no images: fill or remove {class_folder}."
            )
        return sorted(found)

    def _unwrapped(self, folder: Path) -> Path:
        """Descend through folders that hold only one other, as unpacked archives do."""
        children = list(self._data_folders(folder).values())
        if len(children) != 1 or folder.resolve().is_relative_to(children[0].resolve()):
            return folder
        [child] = children
        return self._unwrapped(child) if child.name == folder.name or subfolders(child) else folder

    def _data_folders(self, folder: Path) -> dict[str, Path]:
        children = subfolders(folder)
        ours = [name for name, path in children.items() if self._is_ours(path)]
        self.unused |= {f"{name}/ (written by early-late)" for name in ours}
        return {name: path for name, path in children.items() if name not in ours}

    def _is_ours(self, folder: Path) -> bool:
        """Whether it is there for our results or our cache."""
        has_results, has_images = False, False
        for _, children, names in os.walk(folder):
            if holds_our_results(names):
                has_results = True
                children.clear()
            elif any(map(is_image, names)):
                has_images = True
                if folder.name != "outputs":
                    return False
        if folder.name == "outputs":
            return has_results or not has_images
        return has_results or self.cache.resolve().is_relative_to(folder.resolve())


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def subfolders(folder: Path) -> dict[str, Path]:
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if is_visible(entry.name) and entry.is_dir()]
    # macOS and Linux spell accents differently.
    return dict(sorted((unicodedata.normalize("NFC", name), folder / name) for name in names))


def _named_splits(root: Path, children: dict[str, Path]) -> dict[str, Path]:
    """The folder of each split, or none if the folders are classes."""
    found, affixes = {}, set()
    for split, spellings in SPLIT_NAMES.items():
        exact = [name for name in children if spellings.fullmatch(name)]
        names = exact or [name for name in children if any(map(spellings.fullmatch, _words(name)))]
        if len(names) > 1 and all(subfolders(children[name]) for name in names):
            raise UserError(
                f"{root} has both {names[0]}/ and {names[1]}/. Move one away, or name the folder "
                f"that holds the classes, as in dataset.root={children[names[0]]}."
            )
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


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def _refuse_unnamed_splits(root: Path, children: dict[str, Path]) -> None:
    inner = [set(subfolders(path)) for path in children.values()]
    if len(inner) > 1 and len(inner[0]) > 1 and all(names == inner[0] for names in inner):
        raise UserError(
            f"The folders in {root} ({', '.join(list(children)[:3])}) have the same subfolders. "
            "If they are splits, name them train, val and test; if classes, move them to train/."
        )


def _check_classes(splits: dict[str, Classes], folders: dict[str, Path]) -> None:
    classes = set().union(*splits.values())
    if len(classes) < 2:
        raise UserError(
            f"{folders['train']} needs one folder for each class, two at least, and has "
            f"{len(classes)}."
        )
    for split in splits:
        for one, other in (("train", split), (split, "train")):
            if absent := splits[one].keys() - splits[other].keys():
                raise UserError(
                    f"The class {min(absent)!r} is in {folders[one]} but not in {folders[other]}. "
                    "Every split needs the same class folders, spelled alike."
                )
