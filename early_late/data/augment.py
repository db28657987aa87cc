"""Augmentation of whole batches. All but erasing's noise is drawn on the CPU."""

from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from early_late.base.tensors import send
from early_late.config.schema import AugmentConfig

RANDAUGMENT_GROUP = 32  # images that share one draw of operations


def distort(images: Tensor, config: AugmentConfig, mean: Tensor) -> Tensor:
    """Shift, flip and RandAugment a batch of uint8 images. `mean` is the set's, by channel."""
    if config.crop:
        images = _shift(images)
    if config.flip:
        flipped = torch.rand(len(images), 1, 1, 1) < 0.5
        images = torch.where(send(flipped, images.device), images.flip(3), images)
    if not config.randaugment:
        return images
    from torchvision.transforms import v2  # slow to import

    if config.paper_randaugment:
        papers = papers_randaugment(config.randaugment, mean, images.shape[1])
        each = v2.Compose([v2.ToPILImage(), papers, v2.PILToTensor()])
        return torch.stack([each(image) for image in images])
    transform = v2.RandAugment(magnitude=config.randaugment, num_magnitude_bins=31)
    return torch.cat([transform(group) for group in images.split(RANDAUGMENT_GROUP)])


def papers_randaugment(magnitude: int, mean: Tensor, channels: int) -> Callable:
    """timm's, for one PIL image. What a rotation or shift uncovers gets the mean colour."""
    from timm.data.auto_augment import rand_augment_transform

    fill = mean.flatten().expand(channels).round().int().tolist()
    settings = {"img_mean": tuple(fill), "interpolation": Image.Resampling.BICUBIC}
    return rand_augment_transform(f"rand-m{magnitude}-mstd0.5-inc1", settings)


def erase(images: Tensor, probability: float) -> Tensor:
    """Fill a box of 2% to a third of some standardised images with noise."""
    if not probability:
        return images
    count, _, height, width = images.shape
    area = torch.empty(count, 1).uniform_(0.02, 1 / 3)
    aspect = torch.empty(count, 1).uniform_(-1.2, 1.2).exp()
    spans = []
    for side, share in ((height, area * aspect), (width, area / aspect)):
        length = (share.sqrt() * side).round().clamp(1, side)
        start = (torch.rand(count, 1) * (side - length + 1)).floor()
        spans.append((torch.arange(side) >= start) & (torch.arange(side) < start + length))
    chosen = torch.rand(count, 1, 1, 1) < probability
    box = chosen & spans[0][:, None, :, None] & spans[1][:, None, None, :]
    noise = torch.randn(images.shape, device=images.device)
    return torch.where(send(box, images.device), noise, images)


def mix(
    inputs: Tensor, labels: Tensor, config: AugmentConfig, classes: int
) -> tuple[Tensor, Tensor]:
    """Mixup or cutmix; a coin decides between them when both are on."""
    if not (config.mixup or config.cutmix):
        return inputs, labels
    from torchvision.transforms import v2

    cut = config.cutmix and (not config.mixup or torch.rand(()) < 0.5)
    method, alpha = (v2.CutMix, config.cutmix) if cut else (v2.MixUp, config.mixup)
    images = inputs if inputs.ndim == 4 else inputs[:, :, None, None]  # a table's rows
    mixed, weights = method(alpha=float(alpha), num_classes=classes)(images, labels)
    return mixed.view_as(inputs), weights


def _shift(images: Tensor) -> Tensor:
    count, channels, height, width = images.shape
    margin = max(1, min(height, width) // 8)
    padded = functional.pad(images, [margin] * 4)
    top, left = torch.randint(2 * margin + 1, (2, count, 1, 1, 1))
    rows = send(top + torch.arange(height)[:, None], images.device)
    columns = send(left + torch.arange(width), images.device)
    strips = padded.gather(2, rows.expand(-1, channels, -1, padded.shape[3]))
    return strips.gather(3, columns.expand(-1, channels, height, -1))
