"""Decoding image files, and the split that streams them from disk."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from early_late.base.errors import UserError, first_line
from early_late.base.randomness import seeded
from early_late.config.schema import AugmentConfig
from early_late.data.augment import distort, erase, mix, papers_randaugment
from early_late.data.splits import Batches, Request, Split, as_point, moments
from early_late.data.streaming import streamed

STATISTICS_SAMPLE = 1000


@dataclass(frozen=True)
class Decoding:
    """The dataset's keys of these names."""

    image_size: int
    channels: int
    crop_fraction: float
    workers: int | None
    cache: str
    paper_augmentation: bool
    pixel_range: tuple[float, float] | None = None  # no key: it is measured on the set


@contextmanager
def _opened(path: str | Path | Image.Image) -> Iterator[Image.Image]:
    try:
        with nullcontext(path) if isinstance(path, Image.Image) else Image.open(path) as file:
            yield file
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"Cannot read the image {path} ({first_line(error)}). Convert it to PNG or remove it."
        ) from error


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
            image = ImageOps.exif_transpose(image)
        if (values := _wide_pixels(image)) is not None:
            low, high = pixel_range or (0, 1 if image.mode == "F" else 65535)
            scaled = (values - np.float64(low)).astype(np.float32) * (255 / (high - low))
            image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")


def centre_crop(image: Image.Image, config: Decoding) -> Image.Image:
    size = (config.image_size, config.image_size)
    return ImageOps.fit(image, size, Image.Resampling.BICUBIC, (1 - config.crop_fraction) / 2)


def as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


@dataclass(kw_only=True)
class FileSplit(Split):
    per_example = ("paths", "digests", "targets")
    stored_name = "FileSplit"

    config: Decoding
    # NumPy arrays, because forked workers would slowly copy lists of Python objects.
    paths: np.ndarray
    digests: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def coordinates(self, index: int) -> np.ndarray | None:
        return as_point(self.plain(index))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.digests.tobytes() + self.targets.tobytes())
        if not self.config.paper_augmentation:
            digest.update(b"augmented by the batch")
        if self.config.pixel_range:
            digest.update(repr(self.config.pixel_range).encode())
        return digest.hexdigest()

    def known_targets(self) -> np.ndarray:
        return self.targets

    @property
    def holds_pixels(self) -> bool:
        return True

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self.paths[index]))

    def image(self, index: int) -> Image.Image:
        return open_image(self.path(index), self.config.channels, self.config.pixel_range)

    def plain(self, index: int) -> Tensor:
        return as_tensor(centre_crop(self.image(index), self.config))

    def statistics(self) -> tuple[Tensor, Tensor]:
        # The training split is shuffled, so its start is a fair sample.
        return moments(self.plain(i)[None] for i in range(min(len(self), STATISTICS_SAMPLE)))

    def batches(
        self, requests: Iterable[Request], augment: AugmentConfig, device: torch.device
    ) -> Batches:
        workers, threads = self.config.workers, torch.get_num_threads()
        if workers is None:  # on a single core, a worker would only take turns with training
            workers = 0 if threads == 1 and device.type == "cpu" else threads
        return streamed(_Decoder(self, augment), requests, workers, device)


@dataclass
class _Decoder:
    split: FileSplit
    augment: AugmentConfig

    def __call__(self, request: Request) -> tuple[Tensor, Tensor]:
        labels = torch.from_numpy(self.split.targets[request.indices])
        if request.seed is None:
            return self._standardise(self._plain(request.indices)), labels
        with seeded(request.seed):
            if self.split.config.paper_augmentation:
                transform = self._papers_transform()
                each = [as_tensor(transform(self.split.image(i))) for i in request.indices]
                images = torch.stack(each)
            else:  # as for a set in memory
                images = distort(self._plain(request.indices), self.augment, self._mean)
            inputs = erase(self._standardise(images), self.augment.erase)
            return mix(inputs, labels, self.augment, len(self.split.classes))

    @property
    def _mean(self) -> Tensor:
        return cast(Tensor, self.split.mean).float()

    def _plain(self, indices: np.ndarray) -> Tensor:
        return torch.stack([self.split.plain(index) for index in indices])

    def _standardise(self, images: Tensor) -> Tensor:
        return images.float().sub_(self._mean).div_(cast(Tensor, self.split.std).float())

    def _papers_transform(self) -> Any:
        from torchvision import transforms

        config, bicubic = self.split.config, transforms.InterpolationMode.BICUBIC
        steps: list[Any] = [lambda image: centre_crop(image, config)]
        if self.augment.crop:
            steps = [transforms.RandomResizedCrop(config.image_size, interpolation=bicubic)]
        if self.augment.flip:
            steps.append(transforms.RandomHorizontalFlip())
        if self.augment.randaugment:
            steps.append(papers_randaugment(self.augment.randaugment, self._mean, config.channels))
        return transforms.Compose(steps)
