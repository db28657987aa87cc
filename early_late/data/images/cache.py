"""The passes over a set's image files before training, whose results are kept on disk."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from early_late.base.files import make_folder, replacing
from early_late.data.holding_out import keys_of
from early_late.data.images.decoding import FileSplit, range_of_wide_pixels
from early_late.data.splits import TensorSplit, as_points

MAX_READ_BYTES = 2 << 30  # of a larger set, only a sample is read before training


def digests(paths: list[str]) -> tuple[np.ndarray, bool]:
    """Eight bytes a file, which survive a copy elsewhere; and whether only some files were read."""
    sizes = [Path(path).stat().st_size for path in paths]
    stride = 1 + sum(sizes) // MAX_READ_BYTES
    keys = keys_of(
        os.fsencode(f"{Path(path).name} {size}") if index % stride else Path(path).read_bytes()
        for index, (path, size) in enumerate(zip(paths, sizes, strict=True))
    )
    return keys, stride > 1


def pixel_range(files: FileSplit) -> tuple[float, float] | None:
    """What becomes black and what white, in images of more than 8 bits. None if there are none."""

    def measure() -> np.ndarray:
        stride = 1 + _total_bytes(files) // MAX_READ_BYTES
        ranges = [range_of_wide_pixels(files.path(i)) for i in range(0, len(files), stride)]
        wide = np.array([found for found in ranges if found])
        if not len(wide):
            return wide
        low, high = wide.min(), wide.max()
        if len(wide) < len(ranges) and low >= 0:  # they must match the 8-bit images beside them
            return np.array([0, next(peak for peak in (1, 255, 65535, high) if high <= peak)])
        return np.array([low, high if high > low else low + 1])

    found = _cached(files, "range", measure)
    return (float(found[0]), float(found[1])) if len(found) else None


def decoded(files: FileSplit) -> TensorSplit:
    def decode() -> np.ndarray:
        images = np.empty((len(files), *files.shape), np.uint8)
        for index, image in enumerate(_decode_all(files)):
            images[index] = image
        return images

    images = _cached(files, "pixels", decode)
    return TensorSplit(
        inputs=torch.from_numpy(images),
        targets=files.targets,
        classes=files.classes,
        shape=files.shape,
        copies=keys_of(image.tobytes() for image in images),
        groups=files.groups,
        is_sampled=files.is_sampled,
    )


def checked(files: FileSplit) -> FileSplit:
    """Find unreadable images and copies by decoding every file. In a large set, compare bytes."""

    def keys_and_pixels() -> np.ndarray:
        parts = (
            (keys_of([x.tobytes()]).view(np.uint8), as_points(x[None])[0])
            for x in _decode_all(files)
        )
        return np.array([np.concatenate(pair).astype(np.uint8) for pair in parts])

    if _total_bytes(files) <= MAX_READ_BYTES:
        keys, pixels = np.hsplit(_cached(files, "points", keys_and_pixels), [8])
        return replace(files, copies=keys.copy().view(np.uint64)[:, 0], pixels=pixels)
    if files.config.allow_copies:
        return replace(files, is_sampled=True)
    contents = (files.path(index).read_bytes() for index in range(len(files)))
    return replace(files, is_sampled=True, copies=_cached(files, "keys", lambda: keys_of(contents)))


def _cached(files: FileSplit, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    config = files.config
    folder = Path(config.cache).expanduser() / "folders"
    make_folder(folder, "dataset.cache")
    code = keys_of(
        [Path(__file__).read_bytes() + Path(__file__).with_name("decoding.py").read_bytes()]
    )[0]
    settings = f"{config.image_size}-{config.channels}-{config.crop_fraction}-{code}"
    # The fingerprint may have skipped an edited file; its time of change gives it away.
    changed = sum(stat.st_mtime_ns for stat in map(os.stat, files.paths)) % 10**15
    path = folder / f"{files.fingerprint()[:32]}-{settings}-{changed}-{name}.npy"
    with suppress(OSError, ValueError, EOFError):  # it is missing, or cut off
        return np.load(path)
    result = compute()
    with replacing(path) as file:
        np.save(file, result)
    return result


def _total_bytes(files: FileSplit) -> int:
    return sum(stat.st_size for stat in map(os.stat, files.paths))


def _decode_all(files: FileSplit) -> Iterator[np.ndarray]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(files), 256):  # map() would queue every image at once
            images = pool.map(files.plain, range(start, min(start + 256, len(files))))
            yield from (image.numpy() for image in images)
