"""`early-late sweep`: tune where the study asks for it, train every arm, and report."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from early_late.base.console import say, show_notes
from early_late.launch.estimate import list_runs
from early_late.store.identity import arm_key
from early_late.studies.folder import StudyFolder
from early_late.studies.plan import Arm, plan_study
from early_late.studies.recipe import Recipe, Run
from early_late.studies.trials import SEED_GAP


def sweep(recipe: Recipe) -> int:
    folder = train_study(recipe)
    return report_and_show(folder) if folder else 0


def report_and_show(folder: Path) -> int:
    """Returns the exit code."""
    # Imported late, so that training need not wait for pandas and matplotlib.
    from early_late.report.collect import collect
    from early_late.report.write import show, show_report_location, write_report

    results = collect([folder])
    write_report(results, folder)
    failed = show(results)
    show_report_location(folder)
    return 1 if failed else 0


def train_study(recipe: Recipe) -> Path | None:
    """Returns the study's folder, or None after a dry run."""
    config, options = recipe.config, recipe.config.study
    plan = plan_study(recipe)
    folder = StudyFolder(recipe, asdict(options))
    tuning = _tuning_runs(folder, [arm for arms in plan.candidates for arm in arms])
    stand_ins = _final_runs(folder, plan.stand_ins)
    recipe.check_plan(folder.path)
    show_notes([*stand_ins[-1].notes, *plan.notes, *folder.notes])
    if config.dry_run:
        if tuning:
            say(f"The final runs take the best {options.tune_key}; here the first stands in.")
        list_runs([*tuning, *stand_ins])
        say(recipe.describe_cost([tuning, stand_ins]))
        return None

    with folder.opened(first=[*tuning, *stand_ins][0]):
        say(recipe.describe_cost([tuning, stand_ins]))
        arms, picks = list(plan.arms), []
        if tuning:
            recipe.train_or_raise(tuning, "Tuning on validation data")
        for candidates in plan.candidates:
            scores = [_validation_score(folder, arm) for arm in candidates]
            if finished := [score for score in scores if score is not None]:
                arms.append(candidates[scores.index(recipe.metric.best(finished))])
                picks.append(_describe_pick(folder, arms[-1], candidates, scores))
            else:
                schedule = candidates[0].settings["schedule"]
                say(f"Left out: with schedule={schedule}, every candidate diverged on some seed.")
        runs = _final_runs(folder, arms)
        folder.record(runs, picks)
        recipe.train(runs, "Training")
    return folder.path


def _tuning_runs(folder: StudyFolder, arms: list[Arm]) -> list[Run]:
    config = folder.recipe.config
    seeds = range(config.seed + SEED_GAP, config.seed + SEED_GAP + config.study.tune_seeds)
    runs = [arm.validation_run.with_seed(seed, probe=False) for arm in arms for seed in seeds]
    return folder.place(runs, final=False)


def _final_runs(folder: StudyFolder, arms: list[Arm]) -> list[Run]:
    config = folder.recipe.config
    seeds = probed = range(config.seed, config.seed + config.study.seeds)
    if not (config.gde.enabled or config.study.probe_points):
        probed = seeds[:1] if config.gde.enabled is None else range(0)
    runs = [arm.run.with_seed(seed, seed in probed) for arm in arms for seed in seeds]
    return folder.place(runs, final=True)


def _validation_score(folder: StudyFolder, arm: Arm) -> float | None:
    """The mean over the seeds, or None if any of them diverged."""
    column = folder.recipe.metric.column(at_best_epoch=folder.study["metric"] == "best")
    scores = [run.folder.summary()[column] for run in _tuning_runs(folder, [arm])]
    return None if None in scores else fmean(scores)


def _describe_pick(folder: StudyFolder, best: Arm, candidates: list[Arm], scores: list) -> dict:
    key, run = folder.study["tune_key"], _final_runs(folder, [best])[0]
    stored = run.folder.description().get("identity", run.identity)  # it may be of other code
    validation = [[arm.settings[key], score] for arm, score in zip(candidates, scores, strict=True)]
    return {"arm": arm_key(stored), "value": best.settings[key], "validation": validation}
