"""From a study's YAML to its arms, all checked before the first of them runs."""

from dataclasses import dataclass, field

from early_late.base.errors import UserError, first_line
from early_late.config.schema import SHARE_KEYS, StudyConfig, overruling
from early_late.store.identity import digest
from early_late.studies.recipe import Recipe, Run, Settings

MAX_VALUES = 200


@dataclass
class Arm:
    """One setting of the recipe, to be run with many seeds."""

    settings: Settings  # what sets it apart from the user's command
    run: Run
    validation_run: Run = None  # only a candidate for tuning has one


@dataclass
class Plan:
    arms: list[Arm] = field(default_factory=list)
    # Each list has one arm for every value of study.tune_key. The best of each joins the arms.
    candidates: list[list[Arm]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def stand_ins(self) -> list[Arm]:
        """The arms, with the first of each list of candidates in the place of its best."""
        return [*self.arms, *(candidates[0] for candidates in self.candidates)]


def plan_study(recipe: Recipe) -> Plan:
    study = recipe.config.study
    schedules = study.schedules = _schedules(recipe, study)
    _check_keys(recipe, study)
    plan = Plan(notes=[*_check_chosen_schedule(recipe, study), *_notes_on_varied(recipe, study)])
    tunes_other_key = study.tune_key not in (None, study.key)
    skipped: dict[str, UserError] = {}
    for settings in _settings(recipe, study, schedules):
        try:
            if tunes_other_key and _matters(study.tune_key, settings):
                plan.candidates.append(_candidates(recipe, study, settings))
            else:
                plan.arms.append(Arm(settings, recipe.prepare(settings)))
        except UserError as error:
            if not study.skip_unfit:
                raise
            skipped.setdefault(settings["schedule"], error)
            plan.notes.append(f"Left out: {first_line(error)}")
    if study.tune_key and not tunes_other_key:
        for name in (*study.references, *schedules):
            if _matters(study.tune_key, {"schedule": name}):
                plan.candidates.append(_candidates(recipe, study, {"schedule": name}))
    plan.arms = _distinct(plan.arms)

    lost = (skipped.keys() & schedules) - {arm.settings["schedule"] for arm in plan.stand_ins}
    if lost:  # a schedule fails at every value, so the fault is not in the values
        raise skipped[min(lost)]
    _check_arms(plan.stand_ins, study)
    return plan


def _schedules(recipe: Recipe, study: StudyConfig) -> list[str]:
    """Those that run at every value."""
    if study.schedules == []:
        raise UserError("study.schedules is empty. Use 'study.schedules=[early]'.")
    chosen = recipe.config.schedule.name
    return study.schedules or ["early" if chosen in study.references else chosen]


def _check_chosen_schedule(recipe: Recipe, study: StudyConfig) -> list[str]:
    """Refuse a schedule that would not run. If the user lists those that do, a note is enough."""
    name = "values" if study.key == "schedule" else "schedules"
    chosen, used = recipe.config.schedule.name, getattr(study, name) or []
    if chosen in (*used, *study.references):
        return []
    notes = recipe.notes_on_unused(["schedule"], f"study.{name} names the schedules.")
    if notes and not recipe.composer.set_by_user([f"study.{name}"]):
        raise UserError(
            f"You chose schedule={chosen}, which study={study.name} does not vary.\n"
            f"Remove that, set 'study.{name}=[{chosen}]', or use study=rate or study=late."
        )
    return notes


def _notes_on_varied(recipe: Recipe, study: StudyConfig) -> list[str]:
    """A note for each of the user's values that the study's own replace."""
    lists = {study.tune_key: "tune_values", study.second_key: "second_values", study.key: "values"}
    notes = []
    for key, name in lists.items():
        if key == "schedule":
            notes += recipe.notes_on_unused(["study.schedules"], f"study.{name} names them.")
        elif key and set(study.references).isdisjoint(study.schedules or []):  # or those use it
            keys = [key, *overruling([key]), *([SHARE_KEYS[key]] if key in SHARE_KEYS else [])]
            notes += recipe.notes_on_unused(keys, f"the study varies it, over study.{name}.")
    return notes


def _check_keys(recipe: Recipe, study: StudyConfig) -> None:
    if fixed := {study.key, study.second_key} & {"seed", "output_dir", "gde.enabled"}:
        raise UserError(f"{fixed.pop()} cannot be swept. For more seeds, set study.seeds.")
    if study.probe_points and recipe.config.gde.enabled is False:
        raise UserError(f"study={study.name} needs the probe. Remove gde.enabled=false.")
    values = study.shares if study.values is None and study.key in SHARE_KEYS else study.values
    axes = {"": (study.key, values), "second_": (study.second_key, study.second_values)}
    for prefix, (key, given) in axes.items():
        if given is not None and key is None:
            raise UserError(
                f"study.{prefix}values needs a study.{prefix}key, such as dropout.rate."
            )
        if key and not given:
            raise UserError(f"{key} needs its values, as in 'study.{prefix}values=[1,2]'.")
    if len(values or [1]) * len(study.second_values or [1]) > MAX_VALUES:
        raise UserError(f"A study takes 1 to {MAX_VALUES} values, or pairs of them. Give fewer.")
    if study.tune_key and not (study.tune_values or (study.tune_key == study.key and study.values)):
        raise UserError("study.tune_key needs study.tune_values.")
    keys = (study.key, study.second_key)
    if study.second_key and (study.key in (None, study.second_key) or "schedule" in keys):
        raise UserError("study.second_key needs another key as study.key. Neither may be schedule.")
    if study.second_key and study.tune_key in keys:
        raise UserError(f"{study.tune_key} is varied and tuned. Set study.tune_key=null.")


def _check_arms(arms: list[Arm], study: StudyConfig) -> None:
    identities = [arm.run.identity for arm in arms]
    dropping = [identity for identity in identities if identity["schedule.name"] != "none"]
    if dropping and all(identity.get("dropout.rate") == 0 for identity in dropping):
        raise UserError("With dropout.rate=0 every arm is the same run. Choose a rate above 0.")
    keys = {key for identity in identities for key in identity}
    groups = {"experiment", *(key.partition(".")[0] for key in keys)}
    for name, key in (("study.key", study.key), ("study.second_key", study.second_key)):
        if key and key not in keys | groups:
            raise UserError(f"{key} changes nothing in study.schedules. Choose another {name}.")


def _settings(recipe: Recipe, study: StudyConfig, schedules: list[str]) -> list[Settings]:
    """Those of each arm, references first."""
    points: list[Settings] = [{}]
    if study.key and study.values is not None:
        points = [{study.key: value} for value in study.values]
    elif study.key:
        points = [{SHARE_KEYS[study.key]: share} for share in study.shares or []]
    if study.second_key:
        seconds = [{study.second_key: value} for value in study.second_values or []]
        points = [point | second for point in points for second in seconds]
    for point in points:
        if study.scale_lr and isinstance(point.get("batch_size"), int):
            base = recipe.identity
            lr = base["optimizer.lr"] * point["batch_size"] / base["batch_size"]
            point["optimizer.lr"] = float(f"{lr:.6g}")
    # A key that changes the baseline too needs a reference at each of its values.
    reference_points: list[Settings] = []
    for point in points:
        shared = {key: value for key, value in point.items() if not _is_treatment(key)}
        if shared not in reference_points:
            reference_points.append(shared)
    references = [{"schedule": n} | point for n in study.references for point in reference_points]
    others = [{"schedule": name} | point for name in schedules for point in points]
    probe = _probe_settings(recipe, study)
    return [probe | settings for settings in (*references, *others)]


def _probe_settings(recipe: Recipe, study: StudyConfig) -> Settings:
    """A study of the gradients measures them as well as it can, unless the user says otherwise."""
    if not study.probe_points:
        return {}
    size = recipe.config.gde.reference_size or "all"
    probe: Settings = {"gde.reference_size": size, "gde.cosine": True}
    if not recipe.config.gde.every:
        probe["gde.points"] = study.probe_points
    own = recipe.composer.set_by_user(probe)
    return {key: value for key, value in probe.items() if key not in own}


def _candidates(recipe: Recipe, study: StudyConfig, settings: Settings) -> list[Arm]:
    arms = []
    for value in study.tune_values or study.values or []:
        own = settings | {str(study.tune_key): value}
        on_validation = own | {"dataset.evaluate_on": "validation"}
        arms.append(Arm(own, recipe.prepare(own), recipe.prepare(on_validation)))
    return arms


def _is_treatment(key: str | None) -> bool:
    return key is not None and key.partition(".")[0] in ("schedule", "dropout")


def _matters(key: str | None, settings: Settings) -> bool:
    return settings["schedule"] != "none" or not _is_treatment(key)


def _distinct(arms: list[Arm]) -> list[Arm]:
    """In a short run, several cutoffs fall on the same step."""
    distinct: dict[str, Arm] = {}
    for arm in arms:
        identity = dict(arm.run.identity)
        if "schedule.cutoff_epoch" in identity:
            identity["schedule.cutoff_epoch"] = arm.run.cutoff_step
        distinct.setdefault(digest(identity), arm)
    return list(distinct.values())
