"""The recipes of a study of the user's own loop. We cannot hash that, so we run it and look."""

import os
import re
import shlex
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from early_late.base.console import duration, say, say_progress, short
from early_late.base.errors import UserError, as_user_error
from early_late.config.compose import Composer
from early_late.config.overrides import key_of
from early_late.config.schema import StudyConfig
from early_late.dropout.watch import STAYS_ON
from early_late.integrations.own_loop.runs import KEYS, TrialSpec, finish, run_script, score_metric
from early_late.integrations.own_loop.trial import Trial
from early_late.launch.launcher import choose_launcher
from early_late.launch.supervisor import launch
from early_late.store.folder import RunFolder, locked
from early_late.store.identity import digest, folder_name
from early_late.store.migrations.records import EARLIER_SCORES
from early_late.store.outputs import EARLIER_REPORTS, Outputs
from early_late.studies.recipe import Recipe, Settings

SCHEDULES = ("none", "standard", "early", "late")
# The overrides that reach a trial or steer the study. The loop's own code decides all else.
OVERRIDES = re.compile(
    r"(study|diagnose)(\..*)?|hydra[./](?!callbacks).*|schedule(\.cutoff_share)?|dropout\.(rate|kind)"
    r"|dataset\.evaluate_on|seed|device|threads|output_dir|dry_run|resume"
)
VARIED = {  # the keys of our studies, and what stands for them in a trial
    "schedule.cutoff_epoch": "schedule.cutoff_share",
    "schedule.cutoff_share": "schedule.cutoff_share",
    "dropout.rate": "dropout.rate",
    "optimizer.lr": "lr_factor",
    None: None,
}
# How libraries complain of a diverged model, as in scikit-learn's "Input contains NaN".
NOT_FINITE = re.compile(r"(?i)\b(nans?|infs?|infinity|non-?finite|not finite|diverged)\b")


class LoopRecipe(Recipe):
    workers, is_parallel = 1, False

    def __init__(self, composer: Composer, command: str, name: str) -> None:
        for key in map(key_of, composer.overrides):
            if not OVERRIDES.fullmatch(key):
                raise UserError(f"{key} does not reach your own loop. Set it there.")
        super().__init__(composer)
        if command == "sweep":
            _fit_to_trials(self.config.study, composer)
            tunes_lr = "lr_factor" in (self.config.study.key, self.config.study.second_key)
            must_read = ["seed", "rate", *(["split"] if self.config.study.tune_key else [])]
        else:  # a diagnosis sees for itself whether the seed and the rate change anything
            tunes_lr, must_read = self.config.diagnose.tunes_lr, ["split"]
        self.template = TrialSpec({}, name, [*must_read, *(["lr_factor"] if tunes_lr else [])])
        self.label, self.identity = folder_name(name), {"command": name}
        self.metric = score_metric(higher_is_better=True)  # until a trial says otherwise
        self.seconds: list[float] = []  # of the stored trials
        self.sizes: dict[str, int] = {}  # of the splits

    def prepare(self, settings: Settings) -> TrialSpec:
        settings = dict(settings)
        schedule, lr_factor = settings.pop("schedule"), settings.pop("lr_factor", 1)
        if schedule not in SCHEDULES:
            raise UserError(f"A trial cannot take schedule={schedule}. Use early or late.")
        config = self.composer.config(settings)
        trial = {
            "seed": config.seed,
            "split": config.dataset.evaluate_on,
            "lr_factor": float(lr_factor),
            "schedule": schedule,
            "rate": 0.0 if schedule == "none" else config.dropout.rate,
            "cutoff_share": config.schedule.cutoff_share if schedule in ("early", "late") else 0.0,
            "kind": config.dropout.kind,
        }
        return replace(self.template, trial=trial)

    def place(self, runs: list[TrialSpec], parent: Path) -> list[TrialSpec]:
        for run in runs:
            run.folder = RunFolder(parent / f"{_name_of(run)}-{digest(run.identity)}")
        return list({run.folder: run for run in runs}.values())

    def describe_cost(self, stages: list[list[TrialSpec]]) -> str:
        pending = len([run for runs in stages for run in runs if not run.folder.is_final()])
        if not self.seconds:
            return f"{pending} runs to train. The first will show how long they take."
        seconds = pending * median(self.seconds) / self.workers
        where = "" if self.workers > 1 else " one after the other"
        return f"{pending} runs to train, in roughly {duration(seconds)}{where}."

    @contextmanager
    def working_in(self, folder: Path, first: TrialSpec) -> Iterator[None]:
        with locked(folder):
            is_of_earlier_release = (folder / EARLIER_SCORES).exists()
            if is_of_earlier_release or not (self.config.resume or self._scores_hold(folder)):
                _put_aside(folder)
            if not self._stored(folder):  # alone, so that a mistake shows before the others start
                self.train_or_raise([first], "A first trial")
            stored = self._stored(folder)
            if self.is_parallel and len(stored) == 1 and stored[0].folder.summary()["read_back"]:
                self._repeat(stored, folder)  # a cache is written once, a checkpoint again
            self.seconds = [run.folder.summary()["seconds"] for run in stored]
            if self.template.command:  # a script names its metric when it reports
                [self.metric] = stored[0].folder.metrics()
            yield

    def train(self, runs: list[TrialSpec], title: str) -> None:
        pending = [run for run in runs if not run.folder.is_final()]
        say_progress(title, len(pending), len(runs))
        for run in pending:
            run.claim()
        if pending:
            self.run_trials(pending, title)

    def run_trials(self, runs: list[TrialSpec], title: str) -> None:
        raise NotImplementedError

    def scores_of(self, run: TrialSpec) -> np.ndarray:
        with as_user_error(f"{run.folder.scores} is damaged", "\nDelete its folder, to train it."):
            scores = np.load(run.folder.scores)
        split = run.trial["split"]
        if np.isfinite(scores).all() and self.sizes.setdefault(split, len(scores)) != len(scores):
            raise UserError(
                f"Training gave {self.sizes[split]} scores on the {split} split, and now "
                f"{len(scores)}. Score the same examples in every trial."
            )
        return scores

    def _stored(self, folder: Path) -> list[TrialSpec]:
        runs = []
        for path in sorted([*folder.glob("runs/*/"), *folder.glob("tuning/*/")]):
            if RunFolder(path).is_final():
                identity = RunFolder(path).description()["identity"]
                trial = {name: identity.get(key, 0.0) for name, key in KEYS.items()}
                runs.append(replace(self.template, trial=trial, folder=RunFolder(path)))
        return runs

    def _scores_hold(self, folder: Path) -> bool:
        """Train one stored trial of each split again, one with dropout if there is one."""

        def how_telling(run: TrialSpec) -> tuple[bool, ...]:
            trial, finished = run.trial, run.folder.summary()["status"] == "finished"
            return finished, trial["cutoff_share"] > 0, trial["rate"] > 0, trial["lr_factor"] != 1

        by_split = {
            run.trial["split"]: run for run in sorted(self._stored(folder), key=how_telling)
        }
        return not by_split or self._repeat(list(by_split.values()), folder)

    def _repeat(self, stored: list[TrialSpec], folder: Path) -> bool:
        """Train these again, in a scratch folder. Returns whether their scores stay the same."""
        scratch = Path(tempfile.mkdtemp(prefix=".check-", dir=folder))
        again = self.place([replace(run) for run in stored], scratch)
        self.train_or_raise(again, "Repeating stored trials, as a check")
        are_same = all(map(_have_same_scores, stored, again))
        before, now = (runs[0].folder.summary()["read_back"] for runs in (stored, again))
        shutil.rmtree(scratch)
        if self.is_parallel and (shared := set(before) & set(now)):
            raise UserError(
                f"Every trial saves and loads {min(shared)}, so trials that run at once would get "
                "each other's.\nPut it under trial.output_dir, or add hydra.launcher.n_jobs=1."
            )
        return are_same


class FunctionRecipe(LoopRecipe):
    """Its trials run in this process, one after the other. An error in one stops the study."""

    def __init__(
        self,
        composer: Composer,
        command: str,
        function: Callable[[Trial], Any],
        higher_is_better: bool,
    ) -> None:
        super().__init__(composer, command, getattr(function, "__name__", "train"))
        self.function, self.metric = function, score_metric(higher_is_better)
        if command == "diagnose":  # its folder has no hash in its name, and takes any settings
            self.identity = {}

    def run_trials(self, runs: list[TrialSpec], title: str) -> None:
        for run in runs:
            started = time.monotonic()
            report = self._call(run)
            report["higher_is_better"] = self.metric.higher_is_better
            finish(run, report, time.monotonic() - started)
            score = run.folder.summary()["test_score"]
            say(f"  {_name_of(run)}: {'diverged' if score is None else self.metric.spell(score)}")

    def _call(self, run: TrialSpec) -> dict[str, Any]:
        trial = Trial(**run.trial)
        trial.record.folder = run.folder.path
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", STAYS_ON)  # the report says it, once
                scores = self.function(trial)
        except Exception as error:
            overflowed = isinstance(error, FloatingPointError | OverflowError)
            complained = isinstance(error, ValueError | RuntimeError | AssertionError)
            if not (overflowed or (complained and NOT_FINITE.search(str(error)))):
                error.add_note(f"In {trial}. The trials before it are saved.")
                raise
            say(f"  Counted as diverged: {error!r}")
            scores = np.nan
        finally:
            for scheduler in trial.record.schedulers.values():
                scheduler.close()
        if not (scores is None and trial.record.report):  # it may report as a script does
            trial.report(scores, higher_is_better=self.metric.higher_is_better)
        return trial.record.report


class ScriptRecipe(LoopRecipe):
    """Its trials go through the launcher, as our own runs do."""

    def __init__(self, composer: Composer, command: str, words: list[str]) -> None:
        if not shutil.which(words[0]):
            raise UserError(f"{words[0]} is no program. Write, for example, `-- python train.py`.")
        super().__init__(composer, command, shlex.join([Path(words[0]).name, *words[1:]]))
        self.launcher = choose_launcher(composer.raw)
        self.workers = self.launcher.workers
        self.is_parallel = self.workers > 1 or self.launcher.kind == "Slurm"
        # The same number for every trial, also one that runs alone, since it changes rounding.
        threads = os.environ.get("OMP_NUM_THREADS", self.launcher.threads(runs=self.workers))
        threads = str(self.config.threads or threads)
        environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads)
        self.template.command = words
        self.template.environment = environment | {"PYTHONUNBUFFERED": "1"}
        if self.workers > 1 and self.config.device != "cpu":  # a lone job keeps all GPUs
            numbers = [str(number) for number in range(torch.cuda.device_count())]
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            self.template.gpus = visible.split(",")[: len(numbers)] if visible else numbers

    def run_trials(self, runs: list[TrialSpec], title: str) -> None:
        self.launcher.check_available()
        launch([[run] for run in runs], run_script, self.launcher, title)


def _fit_to_trials(study: StudyConfig, composer: Composer) -> None:
    """Put a study's keys into a trial's terms: shares of the run, and factors of its own lr."""
    keys = (study.key, study.second_key, study.tune_key)
    reasons = [f"varies {key}" for key in keys if key not in VARIED]
    if study.probe_points or study.metric == "best":
        reasons.append("needs measurements by our trainer")
    if reasons:
        raise UserError(
            f"study={study.name} {reasons[0]}, and a trial has only a cutoff, a rate and a factor "
            "of the learning rate.\nUse study=cutoff, late, rate, grid or lr. For GDE, call "
            "trial.log_gradients in any of them."
        )
    if {"optimizer.lr", "schedule.cutoff_epoch"} & set(keys[1:]) - {study.key}:
        raise UserError("In your own loop, a cutoff or a learning rate must be study.key.")
    if study.key == "optimizer.lr":
        if composer.set_by_user(["study.values"]):
            raise UserError("We do not know your learning rate. Set study.lr_factors instead.")
        study.values = study.lr_factors
    elif study.key == "schedule.cutoff_epoch":
        if study.values is not None:
            raise UserError("Your loop has no epochs that we know. Set 'study.shares=[0.1,0.5]'.")
        study.values = study.shares
    study.key, study.second_key, study.tune_key = (VARIED[key] for key in keys)


def _name_of(run: TrialSpec) -> str:
    """Such as early-p0.1-cut0.167-lr1-seed0."""
    prefixes = {"rate": "p", "cutoff_share": "cut", "lr_factor": "lr"}
    words = [f"{prefixes[name]}{run.trial[name]:.3g}" for name in prefixes if run.trial[name]]
    return folder_name(run.trial["schedule"], *words, f"seed{run.trial['seed']}")


def _have_same_scores(first: TrialSpec, second: TrialSpec) -> bool:
    before, now = np.load(first.folder.scores), np.load(second.folder.scores)
    return before.shape == now.shape and np.allclose(before, now, atol=0, equal_nan=True)


def _put_aside(folder: Path) -> None:
    """Move the trials and the report into a numbered folder."""
    places = (folder / EARLIER_REPORTS / str(number) for number in count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for command in ("report", "diagnose"):
        Outputs(folder, command).move_to(place)
    for name in ("sweep.json", "runs", "tuning", EARLIER_SCORES):
        if (folder / name).exists():
            (folder / name).rename(place / name)
    say(
        f"The stored scores may no longer hold, so we start anew. They are now in {short(place)}. "
        "If nothing was edited, and training does not repeat exactly, use resume=True."
    )
