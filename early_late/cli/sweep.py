"""`early-late sweep`: tune where the study asks for it, train every arm, and report."""

from dataclasses import asdict, replace

from early_late.base.console import say, show_notes
from early_late.config.compose import Composer
from early_late.config.schema import CommandConfig
from early_late.launch.estimate import show_dry_run
from early_late.store.identity import arm_key
from early_late.studies.arms import Arm, Recipe
from early_late.studies.choosing import Study, StudyFolder
from early_late.studies.plan import plan_study
from early_late.studies.trials import SEED_GAP


def sweep(composer: Composer) -> int:
    recipe = Recipe(_with_experiment_of_study(composer))
    config, options = recipe.config, recipe.config.study
    plan = plan_study(recipe)
    recipe.schedule_options.refuse_unknown()
    seeds = range(config.seed, config.seed + options.seeds)
    tuning_seeds = range(config.seed + SEED_GAP, config.seed + SEED_GAP + options.tune_seeds)
    folder = StudyFolder.of(recipe, asdict(options))
    study = Study(folder, recipe.train, options.metric == "best", _probed_seeds(config, seeds))

    tuning = study.tuning_runs([arm for arms in plan.candidates for arm in arms], tuning_seeds)
    stand_ins = study.final_runs(plan.stand_ins, seeds)
    show_notes([*stand_ins[-1].notes, *plan.notes, *folder.notes])
    if config.dry_run:
        if tuning:
            say(
                f"The final runs take the best {options.tune_key}; here the first stands in for it."
            )
        show_dry_run([tuning, stand_ins], recipe.launcher)
        return 0

    with recipe.working_in(folder.path):
        folder.claim()
        arms, picks = list(plan.arms), []
        if tuning:
            study.tune(tuning, "Tuning on validation data")
        for candidates in plan.candidates:
            if best := study.best(candidates, tuning_seeds):
                arms.append(best)
                picks.append(_describe_pick(study, best, candidates, tuning_seeds, seeds))
            else:
                schedule = candidates[0].settings["schedule"]
                say(f"Left out: with schedule={schedule}, every candidate diverged on some seed.")
        study.confirm(arms, seeds, picks, "Training")

        # Imported late, so that training need not wait for pandas and matplotlib.
        from early_late.report.collect import collect
        from early_late.report.write import show, show_report_location, write_report

        results = collect([folder.path])
        write_report(results, folder.path)
    failed = show(results)
    show_report_location(folder.path)
    return 1 if failed else 0


def _with_experiment_of_study(composer: Composer) -> Composer:
    """Add study.experiment, unless the user names a recipe."""
    experiment = composer.config().study.experiment
    keys = ("model", "dataset", "experiment", "model._target_", "dataset._target_")
    if not experiment or composer.config_name or composer.config_dir or composer.set_by_user(keys):
        return composer
    say(f"No recipe is named, so this study uses experiment={experiment}.")
    return replace(composer, overrides=[*composer.overrides, f"experiment={experiment}"])


def _probed_seeds(config: CommandConfig, seeds: range) -> range:
    if config.gde.enabled or config.study.probe_points:
        return seeds
    return seeds[:1] if config.gde.enabled is None else range(0)


def _describe_pick(
    study: Study, best: Arm, candidates: list[Arm], tuning_seeds: range, seeds: range
) -> dict:
    key = study.folder.study["tune_key"]
    scores = [[arm.settings[key], study.validation_score(arm, tuning_seeds)] for arm in candidates]
    [run] = study.final_runs([best], seeds[:1])
    stored = run.folder.description().get("identity", run.identity)  # it may be of other code
    return {"arm": arm_key(stored), "value": best.settings[key], "validation": scores}
