"""The defaults for pretrained weights, which any experiment or key of the user's overrides."""

from statistics import fmean
from typing import Any

from omegaconf import DictConfig

from early_late.config import packaged_options

GREY = ("fashion14", "mnist", "fashion_mnist")
COLOUR = ("cifar10", "cifar100")
RESIZED = ("folder", "imagenet")


def is_pretrained(model: Any) -> bool:
    target = str(model.get("_target_"))
    from_zoo = target.startswith("early_late.models.zoo.") and model.get("pretrained") is True
    return from_zoo or target.endswith(".from_pretrained")


def defaults_for(raw: DictConfig) -> dict[str, Any]:
    """training/prepare.py fills in the nulls, once it knows the data and the model."""
    choices = raw.hydra.runtime.choices
    defaults: dict[str, Any] = {}
    # A user's own file for a group holds their choices, and comes before these defaults.
    if choices["optimizer"] in packaged_options("optimizer"):
        defaults["optimizer"] = {"lr": None}
    if choices["dataset"] not in packaged_options("dataset"):
        return defaults
    defaults |= {"epochs": None, "batch_size": None}
    inputs, name = inputs_of_weights(raw.model), raw.dataset.get("name", None)
    if inputs and name in (*GREY, *COLOUR, *RESIZED):
        size, mean, std = inputs
        if name in GREY or raw.dataset.channels == 1:
            mean, std = [round(fmean(mean), 4)], [round(fmean(std), 4)]
        defaults["dataset"] = {"mean": mean, "std": std}
        if name in RESIZED:
            defaults["dataset"]["image_size"] = size
    return defaults


def inputs_of_weights(model: Any) -> tuple[int, list[float], list[float]] | None:
    """The image size, mean and standard deviation that the weights were trained with."""
    name = model.get("name")
    try:
        if model["_target_"].endswith("from_timm"):
            import timm

            if ":" in name:  # a name on the hub, or a folder
                settings = timm.create_model(name).pretrained_cfg
            else:
                settings = timm.get_pretrained_cfg(name).to_dict()
            return settings["input_size"][-1], list(settings["mean"]), list(settings["std"])
        if model["_target_"].endswith("from_torchvision"):
            from torchvision.models import get_model_weights

            transform = get_model_weights(name).DEFAULT.transforms()
            return transform.crop_size[0], list(transform.mean), list(transform.std)
    except (AttributeError, ValueError, RuntimeError, OSError):
        pass  # the name is unknown, which building the model will explain
    return None
