"""When a diagnosis has nothing to say. Each message gives the reason, then what to change."""

from typing import NoReturn

import numpy as np

from early_late.base.errors import UserError
from early_late.studies.statistics import Difference
from early_late.studies.trials import Setting, Trials
from early_late.tasks.metric import Metric

# With fewer, a t interval over examples that are each right or wrong does not hold.
MIN_EXAMPLES = 30
MIN_OUTSIDE_LARGEST_CLASS = 10
MORE_DATA = "Hold out more, or bring more data."


class NoVerdict(UserError):
    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(f"No verdict: {reason}\n{advice}")


def check_size(split: str, examples: int) -> None:
    if examples < MIN_EXAMPLES:
        raise NoVerdict(
            f"the {split} split has {examples} examples or groups that are independent, too few to "
            "tell two settings apart.",
            f"It needs {MIN_EXAMPLES} or more. {MORE_DATA}",
        )


def check_classes(split: str, labels: np.ndarray) -> None:
    others = len(labels) - np.bincount(labels).max()
    if others < MIN_OUTSIDE_LARGEST_CLASS:
        raise NoVerdict(
            f"all but {others} of the {len(labels):,} {split} examples are of one class, too few "
            "to tell a model from always guessing that class.",
            f"It needs {MIN_OUTSIDE_LARGEST_CLASS} or more of the other classes. Bring more "
            "examples of them, and then compare on balanced accuracy.",
        )


def head_only() -> NoReturn:
    raise NoVerdict(
        "dropout reaches only the model's head, so it says nothing about the layers before it.",
        "Put dropout layers between those, or use the kind stochastic_depth or drop_connect.",
    )


def check_learned(trials: Trials, settings: list[Setting], trivial: tuple[str, float]) -> None:
    """One of the settings must beat the trivial predictor by more than a standard error."""
    metric, (name, trivial_score) = trials.metric, trivial
    means = []
    for setting in settings:
        if finished := list(trials.finished(setting, "validation").values()):
            scores = np.mean(finished, axis=0)
            means.append(scores.mean())
            if metric.gain(scores.mean() - trivial_score) > scores.std() / np.sqrt(len(scores)):
                return
    raise NoVerdict(
        f"the model learned nothing that shows in its validation {metric.label}: "
        f"{metric.spell(metric.best(means))}, against {metric.spell(trivial_score)} "
        f"for the {name}.",
        "Check the inputs and targets, train longer or change the model. If one class is most of "
        "the data, weigh the classes and compare on balanced accuracy.",
    )


def check_seeds_differ(trials: Trials, baseline: Setting) -> None:
    first, *others = trials.finished(baseline, "validation").values()
    if len(others) > 1 and all(np.array_equal(first, other) for other in others):
        raise NoVerdict(
            f"every seed scores exactly {trials.metric.spell(first.mean())}, so the model learned "
            "nothing, the task is too easy, or training ignores the seed.",
            "Check those, or compare on a finer score, such as the loss.",
        )


def measured(gain: Difference | None, metric: Metric, split: str) -> Difference:
    """The gain of dropout, if there is one to judge."""
    if gain is None:
        raise NoVerdict(
            f"too many runs on the {split} split diverged to compare dropout with none.",
            "Lower the learning rate or the drop rate.",
        )
    if gain.margin == 0:
        what = f"leaves every seed's {metric.label} as it is"
        if gain.mean:
            what = f"changes every seed's {metric.label} alike"
        raise NoVerdict(
            f"dropout {what} on the {split} split, which leaves no way to judge the noise.",
            "Compare on a finer score, such as the loss (task.metric=loss). If this is one, check "
            "that training uses the schedule and the seed.",
        )
    return gain
