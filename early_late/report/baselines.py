"""Which arm each arm is compared with."""

from early_late.base.errors import UserError, listed
from early_late.report.results import ArmResults, in_a_sentence
from early_late.store.identity import OUR_SOURCE

# A control is compared unasked only with an arm that shares these.
MUST_BE_SHARED = ("data", "dataset.evaluate_on", OUR_SOURCE)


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
