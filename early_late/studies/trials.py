"""What a diagnosis asks to have trained, and the scores that it has got back."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from early_late.studies.statistics import Difference, difference_over_examples
from early_late.tasks.metric import Metric

SEED_GAP = 1000  # between the seeds that choose and those that confirm, which must not share any
Split = Literal["validation", "test"]


@dataclass(frozen=True)
class Setting:
    """The default is the user's own recipe, without dropout."""

    schedule: str = "none"
    rate: float = 0.0
    cutoff_share: float = 0.0  # of the run's steps; 0 for a schedule without a cutoff
    lr_factor: float = 1.0  # times the user's learning rate


class Request(NamedTuple):
    setting: Setting
    seed: int
    split: Split


# Trains the requests, under a title. For each it gives a score for every held-out example, or a
# single one for them all, or None if training diverged.
Train = Callable[[list[Request], str], Sequence[np.ndarray | None]]


def requests_for(
    settings: Iterable[Setting], seeds: range, split: Split = "validation"
) -> list[Request]:
    return [Request(setting, seed, split) for setting in settings for seed in seeds]


@dataclass
class Trials:
    """Every step of a diagnosis asks through this, so that nothing is trained twice."""

    train: Train
    metric: Metric
    scores: dict[Request, np.ndarray | None] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.scores)

    def run(self, requests: list[Request], title: str) -> None:
        if new := [request for request in dict.fromkeys(requests) if request not in self.scores]:
            self.scores.update(zip(new, self.train(new, title), strict=True))

    def by_seed(self, setting: Setting, split: Split) -> dict[int, np.ndarray | None]:
        return {
            request.seed: scores
            for request, scores in self.scores.items()
            if (request.setting, request.split) == (setting, split)
        }

    def finished(self, setting: Setting, split: Split) -> dict[int, np.ndarray]:
        return {seed: s for seed, s in self.by_seed(setting, split).items() if s is not None}

    def has_diverged(self, setting: Setting, split: Split = "validation") -> bool:
        return any(scores is None for scores in self.by_seed(setting, split).values())

    def ranked(self, settings: Iterable[Setting], seeds: range) -> list[Setting]:
        """Those that ran on all these seeds and never diverged, best first. Ties keep order."""
        gains = {}
        for setting in settings:
            scores = self.finished(setting, "validation")
            if scores.keys() >= set(seeds) and not self.has_diverged(setting):
                total = math.fsum(scores[seed].mean() for seed in seeds)
                gains[setting] = self.metric.gain(float(f"{total:.12g}"))  # rounding breaks no tie
        return sorted(gains, key=lambda setting: -gains[setting])

    def gain(self, setting: Setting, baseline: Setting, split: Split) -> Difference | None:
        """Above zero where `setting` is better. None with fewer than two complete pairs."""
        ours, theirs = self.finished(setting, split), self.finished(baseline, split)
        differences = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
        if len(differences) < 2:
            return None
        return difference_over_examples(self.metric.gain(np.array(differences)))
