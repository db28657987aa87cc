"""The commands as Python functions. They return their results, and raise instead of exiting."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from early_late.base.errors import Stopped, UserError
from early_late.cli.diagnose import find_verdict
from early_late.cli.main import composer_for, parse, recipe_for
from early_late.cli.sweep import train_study
from early_late.cli.train import train_one
from early_late.config.compose import Composer
from early_late.config.overrides import make_override
from early_late.data.run_data import forget_data
from early_late.finished.trained_run import TrainedRun, load_run
from early_late.integrations.own_loop.recipe import FunctionRecipe
from early_late.integrations.own_loop.trial import Trial
from early_late.report.collect import collect
from early_late.report.write import Study, show_report_location, write_report
from early_late.studies.verdict import Verdict

TrainingFunction = Callable[[Trial], Any]


def train(*overrides: str) -> TrainedRun:
    """`early-late train` with these overrides. Gives what `load_run` would."""
    with _raising():
        composer, _ = _command("train", overrides)
        return load_run(train_one(composer).folder.path)


def sweep(*arguments: str | TrainingFunction, higher_is_better: bool | None = None) -> Study:
    """`early-late sweep` with these overrides.

    If a function is among them, it trains in the place of our trainer, as in `diagnose`.
    """
    functions = [argument for argument in arguments if callable(argument)]
    with _raising():
        composer, flags = _command("sweep", [word for word in arguments if not callable(word)])
        if not functions:
            folder = train_study(recipe_for("sweep", composer, flags))
        elif len(functions) > 1 or higher_is_better is None:
            raise UserError("Pass one function, and higher_is_better: False for a loss.")
        else:
            folder = train_study(FunctionRecipe(composer, "sweep", functions[0], higher_is_better))
        assert folder is not None
        results = collect([folder])
        study = write_report(results, folder)
        show_report_location(folder)
        if results.incomplete:
            raise UserError("\n".join(["Not all runs finished:", *results.problems[:3]]))
        return study


def diagnose(
    train: TrainingFunction,
    *,
    higher_is_better: bool,
    output_dir: str | Path | None = None,
    rate: float = 0.1,
    kind: str = "dropout",
    seed: int = 0,
    trivial_score: float | None = None,
    resume: bool = False,
    **options: int | Sequence[float] | None,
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
        trivial_score: the validation score of a guess that ignores the inputs, to be beaten.
        resume: reuse stored scores unchecked, for training that does not repeat exactly.
        options: the command's diagnose.* keys, such as `max_runs=30` or `lr_factors=[]`.
    """
    settings = {f"diagnose.{key}": np.asarray(value).tolist() for key, value in options.items()}
    settings |= {"dropout.rate": rate, "dropout.kind": kind, "seed": seed, "resume": resume}
    settings["output_dir"] = str(output_dir) if output_dir else None
    trivial = None if trivial_score is None else ("trivial guess", float(trivial_score))
    with _raising():
        composer, _ = _command("diagnose", [make_override(*item) for item in settings.items()])
        recipe = FunctionRecipe(composer, "diagnose", train, higher_is_better)
        outcome = find_verdict(recipe, trivial)
        assert outcome is not None
        verdict, folder = outcome
        verdict.html = write_report(collect([folder]), folder).html
        show_report_location(folder)
        return verdict


def _command(name: str, overrides: Sequence[Any]) -> tuple[Composer, Namespace]:
    flags = parse(list(map(str, overrides)))
    composer = composer_for(name, flags)
    if flags.multirun or flags.cfg or composer.config().dry_run:
        raise UserError("-m, --cfg and dry_run give no result. Use them on the command line.")
    return composer, flags


@contextmanager
def _raising() -> Iterator[None]:
    forget_data()
    try:
        yield
    except UserError as error:
        raise ValueError(str(error)) from error.__cause__
    except Stopped:
        raise KeyboardInterrupt("Stopped, and saved. The same call carries on.") from None
