"""Any classifier from timm or torchvision, fitted to the dataset."""

import difflib
from typing import Any

from torch import nn

from early_late.dropout.head import weight_layers


def from_timm(
    name: str,
    pretrained: bool,
    in_channels: int,
    image_size: int,
    num_classes: int,
    dropout_kind: str,
    **options: Any,
) -> nn.Module:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise ValueError(_unknown(name, timm.list_models()))
    if dropout_kind == "stochastic_depth":
        options.setdefault("drop_path_rate", 0.1)  # at 0, timm builds no layers to schedule
    settings = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    if settings is not None and settings.fixed_input_size:
        options.setdefault("img_size", image_size)
    return timm.create_model(
        name, pretrained=pretrained, in_chans=in_channels, num_classes=num_classes, **options
    )


def from_torchvision(
    name: str, pretrained: bool, in_channels: int, image_size: int, num_classes: int, **options: Any
) -> nn.Module:
    from timm.models import adapt_input_conv
    from torchvision import models

    if name not in models.list_models(models):
        raise ValueError(_unknown(name, models.list_models(models)))
    if name.startswith("vit_") and not pretrained:
        options.setdefault("image_size", image_size)
    if name in ("googlenet", "inception_v3") and not pretrained:
        options = {"aux_logits": False, "init_weights": True} | options
    if pretrained:
        model = models.get_model(name, weights="DEFAULT", **options)
        _resize_head(model, num_classes)
    else:
        model = models.get_model(name, num_classes=num_classes, **options)
    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    stem.weight = nn.Parameter(adapt_input_conv(in_channels, stem.weight.detach()))
    stem.in_channels = in_channels
    return model


def _resize_head(model: nn.Module, classes: int) -> None:
    name = weight_layers(model)[-1]
    head: Any = model.get_submodule(name)
    outputs, inputs = head.weight.shape[:2]
    if outputs != classes:
        is_linear = isinstance(head, nn.Linear)
        new = nn.Linear(inputs, classes) if is_linear else nn.Conv2d(inputs, classes, 1)
        model.set_submodule(name, new)


def _unknown(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names)
    return f"model.name={name} is unknown." + (f" Close ones: {', '.join(close)}." if close else "")
