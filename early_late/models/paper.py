"""The paper's architectures and their micro versions, from timm, with the paper's dropout places.

The trainer sets every rate. Building with a drop path above 0 only makes timm create the layers.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from timm.layers import DropPath, trunc_normal_
from timm.models import ConvNeXt, MlpMixer, ResNet, SwinTransformer, VisionTransformer
from timm.models.resnet import BasicBlock
from torch import nn

from early_late.dropout.sites import find_sites

ANY_RATE = 0.1


def vit(
    in_channels: int,
    image_size: int,
    num_classes: int,
    width: int,
    depth: int,
    heads: int,
    patch_size: int | None,
    class_token_std: float | None = None,
) -> nn.Module:
    shape = {"embed_dim": width, "depth": depth, "num_heads": heads}
    build = partial(VisionTransformer, in_chans=in_channels, num_classes=num_classes, **shape)
    model = _patched(build, image_size, patch_size)
    if class_token_std is not None:
        [token] = (p for name, p in model.named_parameters() if name.endswith("cls_token"))
        trunc_normal_(token, std=class_token_std)
    return model


def mixer(
    in_channels: int,
    image_size: int,
    num_classes: int,
    width: int,
    depth: int,
    patch_size: int | None,
) -> nn.Module:
    shape = {"embed_dim": width, "num_blocks": depth}
    build = partial(MlpMixer, in_chans=in_channels, num_classes=num_classes, **shape)
    return _patched(build, image_size, patch_size)


def swin(
    in_channels: int,
    image_size: int,
    num_classes: int,
    width: int,
    depths: list[int],
    heads: list[int],
) -> nn.Module:
    model = SwinTransformer(
        img_size=image_size,
        in_chans=in_channels,
        num_classes=num_classes,
        embed_dim=width,
        depths=depths,
        num_heads=heads,
        drop_path_rate=ANY_RATE,
    )
    # timm's Swin has no dropout after the embedding. A hook keeps timm's checkpoint keys.
    model.patch_embed.pos_drop = nn.Dropout()
    model.patch_embed.register_forward_hook(lambda embed, _, tokens: embed.pos_drop(tokens))
    return _without_dropout(model, "head")


def convnext(in_channels: int, num_classes: int, widths: list[int], depths: list[int]) -> nn.Module:
    model = ConvNeXt(
        in_chans=in_channels,
        num_classes=num_classes,
        dims=tuple(widths),
        depths=tuple(depths),
        drop_path_rate=ANY_RATE,
    )
    return _without_dropout(model, "")  # the paper uses stochastic depth alone here


def resnet(in_channels: int, num_classes: int, widths: list[int]) -> nn.Module:
    model = ResNet(
        BasicBlock,
        (1,) * len(widths),
        channels=tuple(widths),
        in_chans=in_channels,
        num_classes=num_classes,
        drop_path_rate=ANY_RATE,
    )
    # ImageNet's stem would shrink a small image to a quarter before the first block.
    model.conv1 = nn.Conv2d(in_channels, 64, 3, stride=2, padding=1, bias=False)
    model.maxpool = nn.Identity()
    for block in model.modules():
        if isinstance(block, BasicBlock):
            block.drop_block = nn.Dropout()  # between the block's two convolutions
    model.drop_rate = False  # the head's rate: as a bool it is no longer found
    return model


def _patched(build: Callable[..., Any], image_size: int, patch_size: int | None) -> nn.Module:
    """A model on patches. Images are padded to a whole number of those."""
    patch_size = patch_size or math.ceil(image_size / 4)
    padding = -image_size % patch_size
    model = build(img_size=image_size + padding, patch_size=patch_size)
    for block in model.blocks:
        for name in ("drop_path", "drop_path1", "drop_path2"):
            if hasattr(block, name):
                setattr(block, name, DropPath(ANY_RATE))
    _without_dropout(model, "head")
    if not padding:
        return model
    pad = nn.ZeroPad2d((padding // 2, padding - padding // 2) * 2)
    return nn.Sequential(OrderedDict(pad=pad, net=model))


def _without_dropout(model: Any, prefix: str) -> nn.Module:
    vars(model).pop("drop_rate", None)  # timm keeps it here for the record only
    for site in find_sites(model):
        if site.kind == "dropout" and site.name.startswith(prefix):
            model.set_submodule(site.name, nn.Identity())
    return model
