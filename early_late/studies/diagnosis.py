"""Tune the learning rate, name the regime, choose a dropout setting, and confirm it once.

This trains nothing itself: it hands requests to a `train` function, and gets scores back.
"""

import math
from dataclasses import dataclass, field, replace

from early_late.base.errors import UserError
from early_late.config.schema import DiagnoseConfig
from early_late.studies import no_verdict
from early_late.studies.no_verdict import NoVerdict
from early_late.studies.statistics import Difference
from early_late.studies.trials import SEED_GAP, Request, Setting, Trials, requests_for

SCHEDULES_FOR = {"underfitting": ["early"], "overfitting": ["late"], "unclear": ["early", "late"]}
MAX_RATE = 0.9
MAX_FURTHER_LRS = 4
RUNS_FOR_A_CLEAR_REGIME = 45  # at most, with the default options
FIRST_REGIME_SEEDS = 3
EARLY_STOP_P = 0.01  # stricter than the last look's 0.05, because every look is a chance to err
# Under max_runs, the share of it that may be spent by the end of each step.
TUNING_SHARE, REGIME_SHARE, SEARCH_SHARE = 0.25, 0.4, 0.6


@dataclass
class Findings:
    """Filled in step by step. Every difference is above zero where the first arm is better."""

    baseline: Setting = field(default_factory=Setting)  # no dropout, at the tuned learning rate
    lr_at_edge: bool = False  # the search ended before it had passed the best one
    standard_on_validation: Difference | None = None  # against the baseline
    regime: str | None = None
    schedules: list[str] = field(default_factory=list)  # those that the search has tried
    # The settings that met the baseline on the test split, the search's winner first. A gain is
    # None where the setting diverged.
    gains: dict[Setting, Difference | None] = field(default_factory=dict)
    baseline_diverged: bool = False  # on any seed of either split
    over_standard: Difference | None = (
        None  # the schedule against standard dropout, on the test split
    )
    capped: bool = False  # whether max_runs cut a step short
    no_verdict: str | None = None  # the reason, and on a second line what to change


class Diagnosis:
    def __init__(
        self,
        trials: Trials,
        options: DiagnoseConfig,
        rate: float,
        seed: int,
        trivial: tuple[str, float] | None = None,
        own_schedule: str | None = None,
    ) -> None:
        """`trivial` is the name and validation score of a predictor that ignores the inputs.

        `own_schedule` is the user's, which is then tried in the place of early and late.
        """
        self.trials, self.options, self.rate, self.seed = trials, options, rate, seed
        self.trivial, self.own_schedule = trivial, own_schedule
        self.max_runs = options.max_runs or math.inf
        self.first_lr_factors = sorted({1.0, *options.lr_factors})
        self.findings = Findings()
        if not rate:
            raise UserError("With dropout.rate=0 every arm is the same run. Choose a rate above 0.")
        if not (options.cutoff_shares and options.rate_factors):
            raise UserError("cutoff_shares and rate_factors need a value each.")
        # Two seeds with and without dropout, on each split. Tuning has trained one of those.
        fewest = len(self.first_lr_factors) + 7
        if self.max_runs < fewest:
            raise UserError(f"max_runs={self.max_runs} is too few. A diagnosis needs {fewest}.")

    def run(self) -> Findings:
        try:
            self._tune_lr()
            regime = self._find_regime()
            if regime != "unclear" and replace(self.options, max_runs=None) == DiagnoseConfig():
                self.max_runs = min(self.max_runs, RUNS_FOR_A_CLEAR_REGIME)
            self._confirm(*self._search(regime))
        except NoVerdict as error:
            self.findings.no_verdict = str(error)
        return self.findings

    def likely_stages(self) -> list[list[Request]]:
        """For an estimate: what a clear regime asks for, with stand-ins for the winners."""
        plain, candidates = Setting(), self._candidates(["early"])
        lrs = [Setting(lr_factor=factor) for factor in self.first_lr_factors]
        lrs.sort(key=_distance_from_own_lr)
        seeds = self._seeds(self.options.search_seeds)
        confirmed = [plain, candidates[0], *lrs[1:2]]
        stages = [
            requests_for(lrs, seeds[:1]),
            requests_for(lrs[:2], seeds[1:]),
            requests_for([self._standard()], self._seeds(FIRST_REGIME_SEEDS)),
            requests_for(candidates, seeds[:1]),
            requests_for(_finalists(candidates), seeds[1:]),
            requests_for(confirmed, self._fresh_seeds(self.options.seeds), "test"),
        ]
        count = sum(map(len, stages))
        if count > self.max_runs:
            return [stage[: int(len(stage) * self.max_runs / count)] for stage in stages]
        return stages

    def _tune_lr(self) -> None:
        title, factors = "Tuning the learning rate", list(self.first_lr_factors)
        if not self.options.tunes_lr:
            return
        while True:
            # In a tie, the user's own learning rate stays.
            settings = sorted((Setting(lr_factor=f) for f in factors), key=_distance_from_own_lr)
            self.trials.run(requests_for(settings, self._seeds(1)), title)
            ranking = self.trials.ranked(settings, self._seeds(1))
            best = ranking[0] if ranking else None
            if not self._may_try(_lr_beyond(best, factors), factors):
                best = self._race(settings, title, TUNING_SHARE)
            further = _lr_beyond(best, factors)
            if further is None or not self._may_try(further, factors):
                break
            factors = sorted([*factors, further])
        if best is None:
            raise NoVerdict("training diverged at every learning rate tried.", "Lower it.")
        self.findings.baseline, self.findings.lr_at_edge = best, further is not None

    def _may_try(self, factor: float | None, tried: list[float]) -> bool:
        if factor is None or len(tried) == len(self.first_lr_factors) + MAX_FURTHER_LRS:
            return False
        return self._affords([Setting(lr_factor=factor)], 1, TUNING_SHARE)

    def _find_regime(self) -> str:
        """The paper's definition: a model overfits if standard dropout helps it."""
        baseline, standard = self.findings.baseline, self._standard()
        pair, most = [baseline, standard], self.options.seeds
        count = max(2, self._seeds_afforded(pair, min(FIRST_REGIME_SEEDS, most), REGIME_SHARE))
        while True:
            self.trials.run(requests_for(pair, self._seeds(count)), "Finding the regime")
            gain = self.trials.gain(standard, baseline, "validation")
            if gain is not None:
                if self.trivial:
                    no_verdict.check_learned(self.trials, pair, self.trivial)
                no_verdict.check_seeds_differ(self.trials, baseline)
            gain = no_verdict.measured(gain, self.trials.metric, "validation")
            if gain.p < EARLY_STOP_P:
                break
            more = self._seeds_afforded(pair, min(count * 3 // 2, most), REGIME_SHARE)
            if more <= count:
                break
            count = more
        regime = "unclear"
        if gain.low > 0:
            regime = "overfitting"
        elif gain.high < 0:
            regime = "underfitting"
        self.findings.standard_on_validation, self.findings.regime = gain, regime
        return regime

    def _search(self, regime: str) -> tuple[Setting, Setting | None]:
        """The best dropout setting and, if the model overfits, its rival: late or standard."""
        title, candidates = "Trying cutoffs and rates", self._candidates(SCHEDULES_FOR[regime])
        first = candidates[0]
        self.findings.schedules = list(dict.fromkeys(setting.schedule for setting in candidates))
        while not self._affords(candidates, 1, SEARCH_SHARE):
            candidates.pop()
            if not candidates:
                return (self._standard(), first) if regime == "overfitting" else (first, None)
        self.trials.run(requests_for(candidates, self._seeds(1)), title)
        best = self._race(candidates, title, SEARCH_SHARE)
        if best is None:
            raise NoVerdict(
                "every dropout setting diverged.", "Lower the learning rate or the drop rate."
            )
        if regime != "overfitting":
            return best, None
        pair = [self._standard(), best]
        shared = min(len(self.trials.by_seed(setting, "validation")) for setting in pair)
        winner, *others = self.trials.ranked(pair, self._seeds(shared))
        return winner, others[0] if others else None

    def _race(self, settings: list[Setting], title: str, share: float) -> Setting | None:
        """All have had one seed, and only the leaders get more. None if all diverge."""
        while ranking := self.trials.ranked(settings, self._seeds(1)):
            if len(settings) == 1:
                return ranking[0]
            leaders = _finalists(ranking)
            count = self._seeds_afforded(leaders, self.options.search_seeds, share)
            seeds = self._seeds(max(count, 1))
            self.trials.run(requests_for(leaders, seeds), title)
            if finished := self.trials.ranked(settings, seeds):
                return finished[0]
        return None

    def _confirm(self, winner: Setting, rival: Setting | None) -> None:
        """The arms and the number of seeds are fixed before the first test score is seen."""
        findings, trials, baseline = self.findings, self.trials, self.findings.baseline
        others = [setting for setting in (self._other_lr(rival), rival) if setting]
        left = int(min(self.max_runs - len(trials), 3 * self.options.seeds + 2))
        while 2 * (2 + len(others)) > left:  # every arm needs two seeds
            others.pop()
            self._note_cap()
        count = min(self.options.seeds, left // 2 - len(others))
        if count < self.options.seeds:
            self._note_cap()
        requests = requests_for([baseline, winner], self._fresh_seeds(count), "test")
        if others:  # they share one arm's runs
            each = max(2, min(count, left - 2 * count) // len(others))
            requests += requests_for(others, self._fresh_seeds(each), "test")
        trials.run(requests, "Confirming on the test split")

        findings.baseline_diverged = any(
            trials.has_diverged(baseline, split) for split in ("validation", "test")
        )
        for setting in (winner, *others):
            diverged = trials.has_diverged(setting, "test")
            findings.gains[setting] = None if diverged else trials.gain(setting, baseline, "test")
        if not trials.has_diverged(winner, "test"):
            no_verdict.measured(findings.gains[winner], trials.metric, "test")
        if rival:
            scheduled = rival if winner.schedule == "standard" else winner
            findings.over_standard = trials.gain(scheduled, self._standard(), "test")

    def _other_lr(self, rival: Setting | None) -> Setting | None:
        """The user's own, to show what tuning gave. If that won, and runs are free, the runner-up.

        Tuning on a few seeds can err, and early dropout may then only make up for its error.
        """
        if self.findings.baseline != Setting():
            return Setting()
        tried = dict.fromkeys(request.setting for request in self.trials.scores)
        others = [s for s in tried if s.schedule == "none" and s != Setting()]
        ranking = self.trials.ranked(others, self._seeds(1))
        return ranking[0] if ranking and rival is None else None

    def _standard(self) -> Setting:
        return replace(self.findings.baseline, schedule="standard", rate=self.rate)

    def _candidates(self, schedules: list[str]) -> list[Setting]:
        """Those nearest to the paper's setting come first, in case max_runs allows only some."""
        schedules = [self.own_schedule] if self.own_schedule else schedules
        rates = {min(float(f"{self.rate * f:.3g}"), MAX_RATE) for f in self.options.rate_factors}
        return [
            replace(self.findings.baseline, schedule=name, rate=rate, cutoff_share=share)
            for rate in sorted(rates, key=lambda rate: (abs(rate - self.rate), rate))
            for share in sorted(set(self.options.cutoff_shares), key=lambda s: (abs(s - 1 / 6), s))
            for name in schedules
        ]

    def _affords(self, settings: list[Setting], seeds: int, share: float) -> bool:
        """Whether these settings can have that many seeds within a share of max_runs."""
        total = len({*self.trials.scores, *requests_for(settings, self._seeds(seeds))})
        fits = total <= max(share * self.max_runs, len(self.trials))
        if not fits:
            self._note_cap()
        return fits

    def _note_cap(self) -> None:
        if self.max_runs == self.options.max_runs:  # the user's cap, and not our own
            self.findings.capped = True

    def _seeds_afforded(self, settings: list[Setting], wanted: int, share: float) -> int:
        while not self._affords(settings, wanted, share):
            wanted -= 1
        return wanted

    def _seeds(self, count: int) -> range:
        return range(self.seed, self.seed + count)

    def _fresh_seeds(self, count: int) -> range:
        return range(self.seed + SEED_GAP, self.seed + SEED_GAP + count)


def _finalists(ranking: list[Setting]) -> list[Setting]:
    return ranking[: max(2, len(ranking) // 3)]


def _distance_from_own_lr(setting: Setting) -> float:
    return abs(math.log(setting.lr_factor))


def _lr_beyond(best: Setting | None, factors: list[float]) -> float | None:
    """The next factor outwards, if the best lies at an edge. Where all diverged, a lower one."""
    if best is None or best.lr_factor == factors[0]:
        return factors[0] * (factors[0] / factors[1])
    if best.lr_factor == factors[-1]:
        return factors[-1] * (factors[-1] / factors[-2])
    return None
