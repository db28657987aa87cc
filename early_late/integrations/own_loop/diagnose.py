"""The diagnosis, with the user's own function in the place of our trainer."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from early_late.base.console import say
from early_late.base.errors import UserError, listed
from early_late.base.files import make_folder, output_path
from early_late.config.schema import DropoutConfig
from early_late.config.settings import check_rules
from early_late.config.study_keys import DiagnoseConfig
from early_late.integrations.own_loop.runner import Runner
from early_late.integrations.own_loop.trial import Trial
from early_late.store.folder import locked
from early_late.store.identity import folder_name
from early_late.store.outputs import Outputs, report_files
from early_late.studies.diagnosis import Diagnosis
from early_late.studies.sentences import Wording
from early_late.studies.trials import Trials
from early_late.studies.verdict import Verdict, conclude
from early_late.tasks.metric import Metric


def diagnose(
    train: Callable[[Trial], Any],
    *,
    higher_is_better: bool,
    output_dir: str | Path | None = None,
    rate: float = 0.1,
    kind: str = "dropout",
    seed: int = 0,
    max_runs: int | None = None,
    trivial_score: float | None = None,
    resume: bool = False,
    **options: int | Sequence[float],
) -> Verdict:
    """Does early or late dropout beat a tuned learning rate, in your own training loop?

    Args:
        train: trains a new model as the Trial says, and returns its score on `trial.split`: one
            for each example, always in the same order, or a single number. NaN means diverged.
            Where examples depend on each other, return (scores, groups).
        higher_is_better: true for an accuracy, false for a loss.
        output_dir: for the scores, the verdict and the report. The same call resumes from it.
        rate, kind: as in DropoutScheduler. The search also tries twice the rate.
        seed: the first of the seeds.
        max_runs: the most trials to ask for.
        trivial_score: the validation score of a guess that ignores the inputs, to be beaten.
        resume: reuse stored scores unchecked, for training that does not repeat exactly.
        options: `seeds`, `search_seeds`, `cutoff_shares`, `rate_factors` and `lr_factors`, as in
            the command's diagnose.* keys. `lr_factors=[]` keeps your learning rate.
    """
    lists: dict[str, Any] = {key: np.asarray(value).tolist() for key, value in options.items()}
    config = DiagnoseConfig(max_runs=max_runs, **lists)
    metric = Metric("score", "score", higher_is_better, digits=".4g")
    wording = Wording(metric, kind, config.tunes_lr)
    name = folder_name("diagnose", getattr(train, "__name__", "train"))
    output = output_path(str(output_dir) if output_dir else None, name)
    trivial = None if trivial_score is None else ("trivial guess", float(trivial_score))
    try:
        check_rules(config)
        check_rules(DropoutConfig(rate, kind))
        runner = Runner(train, wording)
        trials = Trials(runner, metric)
        diagnosis = Diagnosis(trials, config, rate, seed, trivial)
        _check_folder(output)
        make_folder(output)
        with locked(output):
            if not runner.open_store(output, resume):
                _put_report_aside(output)
            say(f"About {sum(map(len, diagnosis.likely_stages()))} trials, if the regime is clear.")
            verdict = conclude(diagnosis.run(), trials, wording)
            if names := runner.store.stays_on:
                verdict.text.append(
                    f"These dropped in every trial, also without dropout: {listed(names, 6)}."
                )

            # Imported late, because pandas and matplotlib take a second.
            from early_late.report.collect import collect
            from early_late.report.write import show_report_location, write_report

            verdict.write(output, wording)
            write_report(collect([output]), output)
    except UserError as error:
        raise ValueError(str(error)) from None
    show_report_location(output)
    return verdict


def _check_folder(output: Path) -> None:
    if (output / "sweep.json").exists() or (output / "identity.json").exists():
        raise UserError(f"{output} holds a command's runs. Choose another output_dir.")
    Outputs(output, "report").check(report_files("diagnose"))
    Outputs(output, "diagnose").check(["verdict.json"])


def _put_report_aside(output: Path) -> None:
    """Move an earlier verdict and its report into a numbered folder."""
    places = (output / "earlier_reports" / str(number) for number in count(1))
    place = next(place for place in places if not place.exists())
    for command in ("report", "diagnose"):
        Outputs(output, command).move_to(place)
    if place.exists():
        say(f"The earlier report is now in {place.relative_to(output)}.")
