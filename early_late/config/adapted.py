"""Other defaults for pretrained weights and for tables. Experiments and the user's keys win.

training/prepare.py fills in the nulls, once it knows the data and the model.
"""

from contextlib import suppress
from statistics import fmean
from typing import Any

from omegaconf import DictConfig

from early_late.config import packaged_options

GREY = ("fashion14", "mnist", "fashion_mnist")
COLOUR = ("cifar10", "cifar100")
RESIZED = ("folder", "imagenet")


def adapted_defaults(raw: DictConfig) -> dict[str, Any]:
    model = raw.get("model")
    if isinstance(model, DictConfig) and is_pretrained(model):
        return _for_finetuning(raw)
    choices = raw.hydra.runtime.choices
    is_whole_recipe = choices.get("experiment") in packaged_options("experiment")
    if choices.get("dataset") != "table" or choices.get("model") != "mlp" or is_whole_recipe:
        return {}
    # A smaller model, since the recipe for images learns a small, noisy table by heart.
    defaults: dict[str, Any] = {"model": {"depth": 2}}
    if choices.get("optimizer") == "adamw":
        defaults["optimizer"] = {"weight_decay": None}
    return defaults


def table_weight_decay(rows: int, classes: int) -> float:
    """Less with more rows, and with more classes, which need larger outputs to tell apart.

    The values were chosen on validation rows of four UCI tables, and on synthetic ones.
    """
    for_a_small_table = 10 / classes if classes else 2
    return float(f"{max(0.05, for_a_small_table * min(1, 3000 / rows)):.2g}")


def is_pretrained(model: Any) -> bool:
    target = str(model.get("_target_"))
    from_zoo = target.startswith("early_late.models.zoo.") and model.get("pretrained") is True
    return from_zoo or target.endswith(".from_pretrained")


def _for_finetuning(raw: DictConfig) -> dict[str, Any]:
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
    # Building the model will explain an unknown name.
    with suppress(AttributeError, ValueError, RuntimeError, OSError):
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
    return None
