"""Name each arm by the settings that tell it from the others."""

import re
from typing import Any

from early_late.report.results import ArmResults
from early_late.store.identity import (
    DATA_LAYOUT,
    OUR_SOURCE,
    START,
    TREATMENT,
    varying_keys,
    without,
)

SHORT_NAMES = {
    "schedule.cutoff_epoch": "cutoff",
    "schedule.cutoff_share": "cutoff",
    "lr_factor": "lr",
    "dropout.rate": "rate",
    "optimizer.lr": "lr",
    "optimizer.name": "optimizer",
    "dataset.name": "dataset",
    "warmup_epochs": "warm-up",
    "batch_size": "batch",
    "schedule.shape": "",
    "dropout.kind": "",
    "model": "",
    OUR_SOURCE: "code",
}
# These mostly follow from another key, and are shown only where two arms would look the same.
SECONDARY = re.compile(rf"data|{START}|model[._]|warmup_epochs|schedule\.|\w+\.(_target_|source)")
ALWAYS_SHOWN = ("dataset.name", "schedule.cutoff_epoch", "schedule.cutoff_share", "schedule.shape")


def name_arms(arms: list[ArmResults]) -> tuple[list[str], list[str]]:
    """Sort and name the arms. Returns the keys that vary, and those among them in the names."""
    unset = {key: None for arm in arms for key in without(arm.settings, *TREATMENT)}
    varying = [k for k in varying_keys(unset | a.settings for a in arms) if k != "schedule.name"]

    def distinct(keys: list[str]) -> int:
        return len({repr([arm.schedule, *map(arm.settings.get, keys)]) for arm in arms})

    shown = list(varying)
    for key in reversed(varying):
        rest = [other for other in shown if other != key]
        is_secondary = SECONDARY.match(key) and key not in ALWAYS_SHOWN
        if is_secondary and distinct(rest) == len(arms):
            shown = rest

    def order(arm: ArmResults) -> list:
        values = [arm.settings.get(key) for key in sorted(shown, key=lambda k: k == "dropout.rate")]
        rank = {"none": 0, "standard": 1}.get(arm.schedule, 2)
        return [rank, arm.schedule, *map(sort_key, values)]

    # These follow from other keys, unless they alone tell two arms apart.
    varying = [key for key in varying if key in shown or key not in (START, DATA_LAYOUT)]
    arms.sort(key=order)
    for arm in arms:
        present = [key for key in shown if arm.settings.get(key) is not None]
        words = [
            f"{SHORT_NAMES.get(key, key)} {spell(arm.settings[key], key)}".strip()
            for key in present
        ]
        arm.name = ", ".join([arm.schedule, *words])
    return varying, shown


def spell(value: Any, key: str = "") -> str:
    if key == "schedule.cutoff_share":
        return f"{100 * value:.3g}%"
    if key == "lr_factor":
        return f"×{value:.3g}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def sort_key(value: Any) -> tuple:
    """Numbers in order, and then anything else as text."""
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))
