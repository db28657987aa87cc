"""How often the real diagnosis is right, when a made-up model stands in for training.

python scripts/simulate_diagnosis.py [DIAGNOSES]
"""

import math
import sys
from dataclasses import dataclass

import numpy as np

from early_late.config.schema import DiagnoseConfig
from early_late.data.leaks import in_blocks
from early_late.studies.diagnosis import Diagnosis
from early_late.studies.sentences import Wording
from early_late.studies.statistics import mean_by_group
from early_late.studies.trials import Request, Setting, Trials
from early_late.studies.verdict import Verdict, conclude
from early_late.tasks.metric import Metric

SCORE = Metric("score", "score", higher_is_better=True)


@dataclass(frozen=True)
class Truth:
    """Effects are in spreads: standard deviations, over seeds, of a paired difference."""

    standard: float = -6.0  # the effect of standard dropout
    gain: float = 0.0  # that of one early and one late setting; the others have none
    tuning: float = 2.0  # what three times the user's learning rate gains, which is the best
    makes_up_for_lr: bool = False  # early dropout gives the same gain at the user's learning rate
    examples: int = 1  # with 1, a trial gives a single number
    luck: float = 0.0  # how far a held-out set's own examples move a difference
    group_size: int = 1  # so many examples have the same luck, as the rows of one subject do
    window: int = 1  # the luck of so many in a row overlaps, as in windows of a series
    averages: bool = True  # whether scores are averaged by group or block, as the product does

    def luck_of_examples(self, rng: np.random.Generator) -> np.ndarray:
        groups = self.examples // self.group_size
        draws = rng.normal(0, self.luck * math.sqrt(groups / 2), groups + self.window - 1)
        return np.convolve(draws, np.ones(self.window) / self.window, "valid").repeat(
            self.group_size
        )

    def units(self) -> np.ndarray:
        if not self.averages:
            return np.arange(self.examples)
        if self.window > 1:
            return in_blocks(self.examples, self.window)
        return np.arange(self.examples) // self.group_size

    def mean(self, setting: Setting) -> float:
        steps_from_best = abs(math.log(setting.lr_factor / 3, 3))
        score = -self.tuning * steps_from_best**2
        if setting.schedule == "standard":
            return score + self.standard
        if setting.schedule == "early" and self.makes_up_for_lr and setting.lr_factor < 3:
            return 0.0
        if (setting.rate, setting.cutoff_share) == (0.2, 1 / 2):
            return score + self.gain
        return score


def simulate(truth: Truth, seed: int, options: DiagnoseConfig | None = None) -> Verdict:
    rng, examples = np.random.default_rng(seed), truth.examples
    # A setting suits some examples better than others, on every seed.
    suits: dict[tuple, np.ndarray] = {}

    def scores(request: Request) -> np.ndarray:
        key = request.setting, request.split
        if key not in suits:
            suits[key] = truth.luck_of_examples(rng)
        # Half of a run's variance is its own, and half is that of its single examples.
        noise = rng.normal(0, 0.5) + rng.normal(0, 0.5 * math.sqrt(examples), examples)
        return mean_by_group(truth.mean(request.setting) + suits[key] + noise, truth.units())

    trials = Trials(lambda requests, title: list(map(scores, requests)), SCORE)
    findings = Diagnosis(trials, options or DiagnoseConfig(), rate=0.1, seed=0).run()
    return conclude(findings, trials, Wording(SCORE, "dropout", tunes_lr=True))


CASES = {
    "no effect": Truth(),
    "no effect, of standard dropout either": Truth(standard=0),
    "no effect; held-out luck of 1 spread": Truth(examples=200, luck=1),
    "the same in 40 groups of 20": Truth(examples=800, luck=1, group_size=20),
    "the same, not averaged by group": Truth(examples=800, luck=1, group_size=20, averages=False),
    "the same in 600 windows of 20": Truth(examples=600, luck=1, window=20),
    "the same, not averaged by block": Truth(examples=600, luck=1, window=20, averages=False),
    **{
        f"an effect of {size} that tuning removes": Truth(tuning=size, makes_up_for_lr=True)
        for size in (0.25, 0.5, 0.75, 1, 2)
    },
    "a gain of 2; underfits": Truth(gain=2),
    "a gain of 2; a score for each example": Truth(gain=2, examples=200),
    "a gain of 2; unclear regime": Truth(gain=2, standard=0),
    "a gain of 2; overfits by 2": Truth(gain=2, standard=2),
    "a gain of 2; held-out luck of 0.5": Truth(gain=2, examples=200, luck=0.5),
}

if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 4000
    print(f"{'':42}{'gain claimed':>13}{'regime named':>14}{'runs: mean':>12}{'most':>6}")
    for name, truth in CASES.items():
        verdicts = [simulate(truth, seed) for seed in range(count)]
        claimed = np.mean([verdict.measurable_gain for verdict in verdicts])
        named = np.mean([verdict.regime != "unclear" for verdict in verdicts])
        runs = [verdict.runs for verdict in verdicts]
        print(f"{name:42}{claimed:13.1%}{named:14.1%}{np.mean(runs):12.1f}{max(runs):6}")
