"""`early-late diagnose`: answer the diagnosis's requests with a recipe's runs, and report."""

import math
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from early_late.base.console import say, say_unwrapped, show_notes
from early_late.base.errors import listed
from early_late.cli.sweep import report_and_show
from early_late.config.overrides import key_of, make_override
from early_late.config.schema import COMMAND_KEYS
from early_late.models.trial import HEAD_ONLY
from early_late.studies import no_verdict
from early_late.studies.diagnosis import Diagnosis
from early_late.studies.folder import StudyFolder
from early_late.studies.recipe import Recipe, Run, Settings
from early_late.studies.sentences import Wording
from early_late.studies.trainer_recipe import TrainerRecipe
from early_late.studies.trials import Request, Setting, Trials
from early_late.studies.verdict import Verdict, conclude, tested
from early_late.training.spec import RunSpec

CHOSEN_KEYS = ("schedule.cutoff_epoch", "schedule.cutoff_share", "dataset.evaluate_on")
EVALUATIONS_PER_RUN = 4  # enough for a curve; only the last one counts


def diagnose(recipe: Recipe) -> int:
    if (outcome := find_verdict(recipe)) is None:
        return 0
    verdict, folder = outcome
    report_and_show(folder)
    say_unwrapped(f"\n{verdict}")
    return 0 if verdict.regime else 1


def find_verdict(
    recipe: Recipe, trivial: tuple[str, float] | None = None
) -> tuple[Verdict, Path] | None:
    """The verdict and the folder that it is written to, or None after a dry run."""
    config, rate = recipe.config, recipe.config.dropout.rate
    folder = StudyFolder(recipe, {"name": "diagnose"})
    runner = _Runner(folder)
    own_schedule = config.schedule.name if config.schedule._target_ else None
    example = Setting(own_schedule or "standard", rate)
    on_test, on_validation = runner.run(example, "test"), runner.run(example, "validation")
    if own_schedule and "schedule.cutoff_epoch" not in on_test.identity:
        config.diagnose.cutoff_shares = [0.0]
    if isinstance(recipe, TrainerRecipe):
        trivial = _check_before_training(on_test, on_validation)
    trials = Trials(runner, recipe.metric)
    diagnosis = Diagnosis(trials, config.diagnose, rate, config.seed, trivial, own_schedule)

    stages = [runner.runs(requests) for requests in diagnosis.likely_stages()]
    recipe.check_plan(folder.path)
    chosen = CHOSEN_KEYS if own_schedule else ("schedule", *CHOSEN_KEYS)
    unused = recipe.notes_on_unused(chosen, "diagnose chooses it.")
    show_notes([*on_validation.notes, *folder.notes, *unused])
    if config.dry_run:
        say(f"If the regime is clear: about {recipe.describe_cost(stages)}")
        return None

    with folder.opened(first=runner.runs([Request(Setting(), config.seed, "validation")])[0]):
        say(f"If the regime is clear: about {recipe.describe_cost(stages)}")
        trials.metric = recipe.metric  # a script names its own in its first trial
        findings = diagnosis.run()
        if not any(request.split == "test" for request in trials.scores):
            folder.record([], [])
        wording = Wording(recipe.metric, config.dropout.kind, config.diagnose.tunes_lr, runner.lr)
        verdict = conclude(findings, trials, wording)
        if runner.stays_on:
            names = listed(sorted(runner.stays_on), 6)
            verdict.text.append(f"These dropped in every trial, also without dropout: {names}.")
        advice: dict[str, Any] = dict.fromkeys(("overrides", "command", "tested"))
        if verdict.regime and isinstance(recipe, TrainerRecipe):
            advice = _command(recipe, runner.train_settings(verdict.setting))
            advice["tested"] = runner.train_settings(tested(findings) or verdict.setting)
            verdict.text.append(f"Use: {advice['command']}")
        verdict.write(folder.path, wording, **advice)
    return verdict, folder.path


class _Runner:
    """Answers the diagnosis's requests with runs of the recipe."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder, self.recipe = folder, folder.recipe
        self.prepared: dict[tuple[Setting, str], Run] = {}
        self.stays_on: set[str] = set()  # what dropped in a user's loop, in spite of the schedule
        self.lr: float | None = None  # the user's own, where we know it
        self.fixed: Settings = {}
        if isinstance(self.recipe, TrainerRecipe):
            base, composer = self.recipe.base, self.recipe.composer
            self.lr = base.peak_lr
            if self.recipe.config.eval_every == 1 and not composer.set_by_user(["eval_every"]):
                self.fixed["eval_every"] = math.ceil(base.epochs / EVALUATIONS_PER_RUN)

    def __call__(self, requests: list[Request], title: str) -> list[np.ndarray | None]:
        runs = self.runs(requests)
        # In a short run, two cutoffs may fall on the same step.
        distinct = list({run.folder.path: run for run in runs}.values())
        if requests[0].split == "test":
            self.folder.record(distinct, [])
        self.recipe.train_or_raise(distinct, title)
        return [self._scores_of(run) for run in runs]

    def runs(self, requests: list[Request]) -> list[Run]:
        """All requests are for the same split."""
        probe = bool(self.recipe.config.gde.enabled)
        runs = [self.run(r.setting, r.split).with_seed(r.seed, probe) for r in requests]
        self.folder.place(runs, final=any(request.split == "test" for request in requests))
        return runs

    def run(self, setting: Setting, split: str) -> Run:
        if (setting, split) not in self.prepared:
            settings = self._settings(setting) | self.fixed | {"dataset.evaluate_on": split}
            self.prepared[setting, split] = self.recipe.prepare(settings)
        return self.prepared[setting, split]

    def train_settings(self, setting: Setting) -> Settings:
        """For a `train` command, where a cutoff in epochs overrules one in the user's files."""
        settings = self._settings(setting)
        if settings.pop("schedule.cutoff_share", None):
            schedule = self.run(setting, "test").config.schedule
            settings["schedule.cutoff_epoch"] = schedule.cutoff_epoch
        return settings

    def _settings(self, setting: Setting) -> Settings:
        settings: Settings = {"schedule": setting.schedule}
        if setting.rate:
            settings["dropout.rate"] = setting.rate
        if setting.cutoff_share:
            settings["schedule.cutoff_share"] = setting.cutoff_share
        if self.lr is None:
            settings["lr_factor"] = setting.lr_factor
        elif setting.lr_factor != 1:
            settings["optimizer.lr"] = float(f"{self.lr * setting.lr_factor:.3g}")
        return settings

    def _scores_of(self, run: Run) -> np.ndarray | None:
        summary = run.folder.summary()
        if summary["status"] != "finished":
            return None
        if summary.get("drops_only_in_head"):
            no_verdict.head_only()
        self.stays_on.update(summary.get("stays_on", []))
        scores = self.recipe.scores_of(run)
        if len(scores) > 1:
            no_verdict.check_size(run.identity["dataset.evaluate_on"], len(scores))
        return scores


def _check_before_training(on_test: RunSpec, on_validation: RunSpec) -> tuple[str, float] | None:
    """Refuse what can give no verdict. Returns the trivial predictor's name and score."""
    for run in (on_test, on_validation):
        data, split = run.data, run.config.dataset.evaluate_on
        no_verdict.check_size(split, len(np.unique(data.units)))
        labels = data.targets[1]
        if data.source.task == "classification" and len(labels) == len(data.held_out):  # no sample
            no_verdict.check_classes(split, labels.numpy())
    if HEAD_ONLY in on_test.notes:
        no_verdict.head_only()
    score = on_validation.trivial.get(on_validation.metric.column())
    return None if score is None else (on_validation.trivial["name"], score)


def _command(recipe: TrainerRecipe, settings: Settings) -> dict[str, Any]:
    """The `train` command with the user's overrides of the recipe, and then the settings."""
    composer, dropped = recipe.composer, ["diagnose.", "hydra", *CHOSEN_KEYS, *COMMAND_KEYS]
    if settings["schedule"] == recipe.config.schedule.name and recipe.config.schedule._target_:
        del settings["schedule"]  # the user's own, which their overrides describe
    else:
        dropped += ["schedule.name", "schedule._target_"]
        dropped += [f"schedule.{option}" for option in recipe.config.schedule.options]
    overrides = [
        word
        for word in recipe.words
        if key_of(word) not in settings and not key_of(word).startswith(tuple(dropped))
    ]
    overrides += [make_override(key, value) for key, value in settings.items()]
    words = ["early-late", "train"]
    if composer.config_dir:
        words += ["--config-dir", str(composer.config_dir)]
    if composer.config_name:
        words += ["--config-name", composer.config_name]
    return {"overrides": overrides, "command": shlex.join([*words, *overrides])}
