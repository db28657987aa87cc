"""Decoding image files, and the split that streams them from disk."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from early_late.base.errors import as_user_error
from early_late.base.randomness import seeded
from early_late.config.schema import AugmentConfig, DatasetConfig
from early_late.data.augment import distort, erase, mix, papers_randaugment
from early_late.data.splits import Batches, Request, Split, moments
from early_late.data.streaming import streamed

STATISTICS_SAMPLE = 1000


@contextmanager
def _opened(path: str | Path | Image.Image) -> Iterator[Image.Image]:
    with as_user_error(f"Cannot read the image {path}", ". Convert it to PNG or remove it."):
        opened = nullcontext(path) if isinstance(path, Image.Image) else Image.open(path)
        with opened as image:
            yield image


def _wide_pixels(image: Image.Image) -> np.ndarray | None:
    """The values, if they have more than 8 bits. convert() would clip those, not scale them."""
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image)
    if not np.isfinite(values).all():
        raise ValueError("it has pixels that are NaN or infinite")
    return values


def range_of_wide_pixels(path: Path) -> tuple[float, float] | None:
    with _opened(path) as file:
        values = _wide_pixels(file)
    return None if values is None else (float(values.min()), float(values.max()))


def open_image(
    path: str | Path | Image.Image, channels: int, pixel_range: tuple[float, float] | None = None
) -> Image.Image:
    """Upright, 8 bits a channel, with transparent parts on white."""
    with _opened(path) as image:
        image.load()
        with suppress(Exception):  # a damaged EXIF block can raise anything
            if image.getexif():  # or else this would only make a copy
                image = ImageOps.exif_transpose(image)
        if (values := _wide_pixels(image)) is not None:
            low, high = pixel_range or (0, 1 if image.mode == "F" else 65535)
            scaled = (values - np.float64(low)).astype(np.float32) * (255 / (high - low))
            image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")


def centre_crop(image: Image.Image, size: int, fraction: float) -> Image.Image:
    return ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC, (1 - fraction) / 2)


def as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


@dataclass(kw_only=True)
class FileSplit(Split):
    per_example = ("paths", "digests", "targets", "pixels")

    config: DatasetConfig
    holds_pixels: bool = True
    pixel_range: tuple[float, float] | None = None  # of images with more than 8 bits
    # NumPy arrays, because forked workers would slowly copy lists of Python objects.
    paths: np.ndarray
    digests: np.ndarray
    targets: np.ndarray
    pixels: np.ndarray | None = None  # a few of each image, once all have been decoded

    def points(self) -> np.ndarray | None:
        return self.pixels

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.digests.tobytes() + self.targets.tobytes())
        if not self.config.paper_augmentation:
            digest.update(b"augmented by the batch")
        if self.pixel_range:
            digest.update(repr(self.pixel_range).encode())
        return digest.hexdigest()

    def known_targets(self) -> np.ndarray:
        return self.targets

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self.paths[index]))

    def image(self, index: int) -> Image.Image:
        return open_image(self.path(index), self.shape[0], self.pixel_range)

    def plain(self, index: int) -> Tensor:
        return as_tensor(self._cropped(self.image(index)))

    @property
    def encoding(self) -> dict[str, Any]:
        """What a checkpoint keeps to decode further images alike."""
        keys = ("image_size", "channels", "crop_fraction")
        decoding = {key: getattr(self.config, key) for key in keys}
        return {"kind": "images", "decoding": decoding | {"pixel_range": self.pixel_range}}

    def statistics(self) -> tuple[Tensor, Tensor]:
        # The training split is shuffled, so its start is a fair sample.
        return moments(self.plain(i)[None] for i in range(min(len(self), STATISTICS_SAMPLE)))

    def batches(
        self, requests: Iterable[Request], augment: AugmentConfig, device: torch.device
    ) -> Batches:
        return streamed(partial(self._batch, augment), requests, self.config.workers, device)

    def _batch(self, augment: AugmentConfig, request: Request) -> tuple[Tensor, Tensor]:
        indices, seed = request
        labels = torch.from_numpy(self.targets[indices])
        mean, std = cast(Tensor, self.mean).float(), cast(Tensor, self.std).float()
        if seed is None:
            return torch.stack(list(map(self.plain, indices))).float().sub_(mean).div_(std), labels
        with seeded(seed):
            if self.config.paper_augmentation:
                transform = self._papers_transform(augment, mean)
                images = torch.stack([as_tensor(transform(self.image(i))) for i in indices])
            else:  # as for a set in memory
                images = distort(torch.stack(list(map(self.plain, indices))), augment, mean)
            inputs = erase(images.float().sub_(mean).div_(std), augment.erase)
            return mix(inputs, labels, augment, len(self.classes))

    def _cropped(self, image: Image.Image) -> Image.Image:
        return centre_crop(image, self.shape[-1], cast(float, self.config.crop_fraction))

    def _papers_transform(self, augment: AugmentConfig, mean: Tensor) -> Any:
        from torchvision import transforms

        bicubic = transforms.InterpolationMode.BICUBIC
        random_crop = transforms.RandomResizedCrop(self.shape[-1], interpolation=bicubic)
        steps = [random_crop if augment.crop else self._cropped]
        if augment.flip:
            steps.append(transforms.RandomHorizontalFlip())
        if augment.randaugment:
            steps.append(papers_randaugment(augment.randaugment, mean, self.shape[0]))
        return transforms.Compose(steps)
