"""`early-late diagnose`: the diagnosis, with our trainer and launchers, and the command to use."""

import math
import shlex
from typing import Any

import numpy as np

from early_late.base.console import say, say_unwrapped, show_notes
from early_late.config.compose import Composer
from early_late.config.overrides import key_of, make_override
from early_late.config.schema import COMMAND_KEYS
from early_late.launch.estimate import describe_cost
from early_late.models.trial import HEAD_ONLY
from early_late.studies import no_verdict
from early_late.studies.arms import Arm, Recipe, Settings
from early_late.studies.choosing import Study, StudyFolder, require_done
from early_late.studies.diagnosis import Diagnosis
from early_late.studies.sentences import Wording
from early_late.studies.statistics import mean_by_group
from early_late.studies.trials import Request, Setting, Trials
from early_late.studies.verdict import conclude, tested
from early_late.training.checkpoint import load_checkpoint
from early_late.training.spec import RunSpec

CHOSEN_KEYS = ("schedule", "schedule.cutoff_epoch", "schedule.cutoff_share", "dataset.evaluate_on")
EVALUATIONS_PER_RUN = 4  # enough for a curve; only the last one counts


def diagnose(composer: Composer, words: list[str]) -> int:
    """`words` are the overrides as the user wrote them, before they were quoted for Hydra."""
    recipe = Recipe(composer)
    config = recipe.config
    folder = StudyFolder.of(recipe, {"name": "diagnose"})
    runner = _Runner(recipe, folder)
    standard = runner.arm(Setting("standard", config.dropout.rate))
    run = standard.validation_run
    trials = Trials(runner, run.metric)
    diagnosis = Diagnosis(trials, config.diagnose, config.dropout.rate, config.seed, _trivial(run))
    _check_held_out(standard.run)
    _check_held_out(run)
    if HEAD_ONLY in run.notes:
        no_verdict.head_only()
    stages = [runner.runs(requests) for requests in diagnosis.likely_stages()]
    recipe.schedule_options.refuse_unknown()
    unused = recipe.notes_on_unused(CHOSEN_KEYS, "diagnose chooses it.")
    show_notes([*run.notes, *folder.notes, *unused])
    say(f"If the regime is clear: about {describe_cost(stages, recipe.launcher)}")
    if config.dry_run:
        return 0

    with recipe.working_in(folder.path):
        folder.claim()
        findings = diagnosis.run()
        if not runner.has_confirmed:
            folder.record([], [])
        wording = Wording(
            run.metric, config.dropout.kind, config.diagnose.tunes_lr, recipe.base.peak_lr
        )
        verdict = conclude(findings, trials, wording)
        advice: dict[str, Any] = dict.fromkeys(("overrides", "command", "tested"))
        if verdict.regime:
            overrides = _overrides(words, runner.train_settings(verdict.setting))
            advice = {"overrides": overrides, "command": _command(composer, overrides)}
            advice["tested"] = runner.train_settings(tested(findings) or verdict.setting)
            verdict.text.append(f"Use: {advice['command']}")
        verdict.write(folder.path, wording, **advice)

        # Imported late, so that training need not wait for pandas and matplotlib.
        from early_late.report.collect import collect
        from early_late.report.write import show, show_report_location, write_report

        results = collect([folder.path])
        write_report(results, folder.path)
    show(results)
    show_report_location(folder.path)
    say_unwrapped(f"\n{verdict}")
    return 0 if verdict.regime else 1


class _Runner:
    """Answers the diagnosis's requests with runs of the user's recipe."""

    def __init__(self, recipe: Recipe, folder: StudyFolder) -> None:
        self.recipe, self.study = recipe, Study(folder, recipe.train)
        self.arms: dict[Setting, Arm] = {}
        self.has_confirmed = False

    def __call__(self, requests: list[Request], title: str) -> list[np.ndarray | None]:
        runs = self.runs(requests)
        # In a short run, two cutoffs may fall on the same step.
        distinct = list({run.folder.path: run for run in runs}.values())
        if requests[0].split == "test":
            self.study.folder.record(distinct, [])
            self.has_confirmed = True
        self.recipe.train(distinct, title)
        require_done(distinct)
        return [_scores_of(run) for run in runs]

    def runs(self, requests: list[Request]) -> list[RunSpec]:
        """All requests are for the same split."""
        probe = bool(self.recipe.config.gde.enabled)
        on_test = any(request.split == "test" for request in requests)
        runs = []
        for setting, seed, _ in requests:
            arm = self.arm(setting)
            runs.append((arm.run if on_test else arm.validation_run).with_seed(seed, probe))
        self.study.place(runs, final=on_test)
        return runs

    def arm(self, setting: Setting) -> Arm:
        if setting not in self.arms:
            every = self.recipe.config.eval_every
            if every == 1 and not self.recipe.composer.set_by_user(["eval_every"]):
                every = math.ceil(self.recipe.base.epochs / EVALUATIONS_PER_RUN)
            fixed = {"dataset.evaluate_on": "test", "eval_every": every}
            self.arms[setting] = self.recipe.arm(self._settings(setting) | fixed)
        return self.arms[setting]

    def train_settings(self, setting: Setting) -> Settings:
        """For a `train` command, where a cutoff in epochs overrules one in the user's files."""
        settings = self._settings(setting)
        if settings.pop("schedule.cutoff_share", None):
            settings["schedule.cutoff_epoch"] = self.arm(setting).run.config.schedule.cutoff_epoch
        return settings

    def _settings(self, setting: Setting) -> Settings:
        settings: Settings = {"schedule": setting.schedule}
        if setting.rate:
            settings["dropout.rate"] = setting.rate
        if setting.cutoff_share:
            settings["schedule.cutoff_share"] = setting.cutoff_share
        if setting.lr_factor != 1:
            settings["optimizer.lr"] = float(f"{self.recipe.base.peak_lr * setting.lr_factor:.3g}")
        return settings


def _scores_of(run: RunSpec) -> np.ndarray | None:
    if run.folder.summary()["status"] != "finished":
        return None
    return mean_by_group(load_checkpoint(run.folder.checkpoint)["scores"].numpy(), run.data.units)


def _trivial(run: RunSpec) -> tuple[str, float] | None:
    score = run.trivial.get(run.metric.column())
    return None if score is None else (run.trivial["name"], score)


def _check_held_out(run: RunSpec) -> None:
    data, split = run.data, run.config.dataset.evaluate_on
    no_verdict.check_size(split, len(np.unique(data.units)))
    labels = data.targets[1]
    if data.source.task == "classification" and len(labels) == len(data.held_out):  # not a sample
        no_verdict.check_classes(split, labels.numpy())


def _overrides(words: list[str], settings: Settings) -> list[str]:
    """The user's overrides of the recipe, and then the settings."""
    dropped = (*settings, *CHOSEN_KEYS, "schedule.name", "schedule._target_", *COMMAND_KEYS)
    kept = [
        word
        for word in words
        if key_of(word) not in dropped and not key_of(word).startswith(("diagnose.", "hydra"))
    ]
    return kept + [make_override(key, value) for key, value in settings.items()]


def _command(composer: Composer, overrides: list[str]) -> str:
    words = ["early-late", "train"]
    if composer.config_dir:
        words += ["--config-dir", str(composer.config_dir)]
    if composer.config_name:
        words += ["--config-name", composer.config_name]
    return shlex.join([*words, *overrides])
