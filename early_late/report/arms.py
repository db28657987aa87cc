"""Set arms side by side: name each by what tells it from the others, and give it its baseline."""

import re
from typing import Any

from early_late.base.errors import UserError, listed
from early_late.report.results import ArmResults, in_a_sentence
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
# A control is compared unasked only with an arm that shares these.
MUST_BE_SHARED = ("data", "dataset.evaluate_on", OUR_SOURCE)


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


def compare_with_schedule(arms: list[ArmResults], schedule: str, *tuned: str) -> None:
    """Each arm meets the first arm with this schedule and, but for `tuned` keys, its own recipe.

    An arm that would then be in no comparison is a control, and meets the first baseline.
    """
    references: dict[str, ArmResults] = {}
    for arm in arms:
        if arm.schedule == schedule:
            references.setdefault(arm.recipe(*tuned), arm)
    for arm in arms:
        if references.get(arm.recipe(*tuned)) is not arm:
            arm.baseline = references.get(arm.recipe(*tuned))

    in_use = [arm for arm in arms if any(other.baseline is arm for other in arms)]
    baselines = in_use or list(references.values())[:1]
    for arm in arms:
        if arm.baseline is None and arm not in baselines:
            arm.baseline = next((other for other in baselines if _may_meet(arm, other)), None)


def compare_with_named(arms: list[ArmResults], name: str) -> None:
    """`name` is an arm's, or a schedule that each recipe has only once."""
    recipes = [arm.recipe() for arm in arms if arm.schedule == name]
    if recipes and len(set(recipes)) == len(recipes):
        compare_with_schedule(arms, name)
        return
    chosen = next((arm for arm in arms if name in (arm.name, in_a_sentence(arm.name))), None)
    if chosen is None:
        names = listed([repr(arm.name) for arm in arms], 12)
        raise UserError(f"baseline={name} does not name one arm. Use one of {names}.")
    split = chosen.settings["dataset.evaluate_on"]
    for arm in arms:
        if arm is not chosen and arm.settings["dataset.evaluate_on"] == split:
            arm.baseline = chosen


def _may_meet(arm: ArmResults, other: ArmResults) -> bool:
    return all(arm.settings.get(key) == other.settings.get(key) for key in MUST_BE_SHARED)
