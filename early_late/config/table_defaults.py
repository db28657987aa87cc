"""The default MLP on a table, which any experiment or key of the user's overrides.

With the recipe for images, it learns a small, noisy table by heart.
"""

from typing import Any

from omegaconf import DictConfig

from early_late.config import packaged_options


def defaults_for(raw: DictConfig) -> dict[str, Any]:
    """Empty for any other data or model. training/prepare_parts.py fills in the null."""
    choices = raw.hydra.runtime.choices
    is_whole_recipe = choices.get("experiment") in packaged_options("experiment")
    if choices.get("dataset") != "table" or choices.get("model") != "mlp" or is_whole_recipe:
        return {}
    defaults: dict[str, Any] = {"model": {"depth": 2}}
    if choices.get("optimizer") == "adamw":
        defaults["optimizer"] = {"weight_decay": None}
    return defaults


def weight_decay(rows: int, classes: int) -> float:
    """Less with more rows, and with more classes, which need larger outputs to tell apart."""
    for_a_small_table = 10 / classes if classes else 2
    return float(f"{max(0.05, for_a_small_table * min(1, 3000 / rows)):.2g}")
