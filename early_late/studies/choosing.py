"""Choose on validation data, then confirm once on other seeds."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from statistics import fmean

from early_late.base.errors import UserError
from early_late.launch.placing import place
from early_late.studies.arms import Arm
from early_late.studies.folder import StudyFolder
from early_late.training.spec import RunSpec


@dataclass
class Study:
    folder: StudyFolder
    train: Callable[[list[RunSpec], str], None]  # trains what is not done yet, under a title
    at_best_epoch: bool = False
    probed_seeds: Container[int] = ()

    def tuning_runs(self, arms: list[Arm], seeds: range) -> list[RunSpec]:
        runs = [arm.validation_run.with_seed(s, probe=False) for arm in arms for s in seeds]
        return self.place(runs, final=False)

    def final_runs(self, arms: list[Arm], seeds: range) -> list[RunSpec]:
        runs = [arm.run.with_seed(s, s in self.probed_seeds) for arm in arms for s in seeds]
        return self.place(runs, final=True)

    def place(self, runs: list[RunSpec], final: bool) -> list[RunSpec]:
        for run in runs:
            run.keeps_weights = final
        return place(runs, self.folder.path / ("runs" if final else "tuning"))

    def tune(self, runs: list[RunSpec], title: str) -> None:
        self.train(runs, title)
        require_done(runs)

    def validation_score(self, arm: Arm, seeds: range) -> float | None:
        """The mean over the seeds, or None if any of them diverged."""
        column = arm.validation_run.metric.column(self.at_best_epoch)
        scores = [run.folder.summary()[column] for run in self.tuning_runs([arm], seeds)]
        return None if None in scores else fmean(scores)

    def best(self, arms: list[Arm], seeds: range) -> Arm | None:
        """An arm that diverged on any seed is never chosen."""
        scores = [self.validation_score(arm, seeds) for arm in arms]
        finished = [score for score in scores if score is not None]
        if not finished:
            return None
        return arms[scores.index(arms[0].validation_run.metric.best(finished))]

    def confirm(self, arms: list[Arm], seeds: range, picks: list[dict], title: str) -> None:
        runs = self.final_runs(arms, seeds)
        self.folder.record(runs, picks)
        self.train(runs, title)


def require_done(runs: list[RunSpec]) -> None:
    failed = [run for run in runs if not run.folder.is_final()]
    if failed:
        folder = failed[0].folder
        raise UserError(
            f"{len(failed)} runs failed, such as: {folder.summary().get('error', 'unknown')}\n"
            f"See {folder.log}. The same command retries them."
        )
