"""The sentences that open a report: what differs, by how much, and what was not controlled."""

from early_late.base.errors import listed
from early_late.report.figures import legend_name
from early_late.report.gradient_tables import early_mean
from early_late.report.results import ArmResults, Results, in_a_sentence
from early_late.report.tables import tuned_changes
from early_late.store.identity import TREATMENT
from early_late.studies.sentences import spell_change
from early_late.studies.statistics import Difference

MAX_NAMED = 3  # arms in one list

Changes = dict[ArmResults, Difference]


def answer(results: Results) -> list[str]:
    if not results.finished_arms:
        return ["No run has finished."]
    changes = {arm: c for arm, c in results.changes(results.column).items() if c.n}
    if not changes:
        return [_without_baseline(results)]
    sentences = _differences(results, changes)
    if tuned := _at_tuned_values(results):
        first = sentences[0]
        sentences[0] = f"At equal {results.study['tune_key']}: {first[0].lower()}{first[1:]}"
    return [*tuned, *sentences, *_gde(results), _not_controlled(results)]


def _differences(results: Results, changes: Changes) -> list[str]:
    metric, measure, against = results.metric, _measure(results), results.against
    ranked = sorted(changes, key=lambda arm: metric.gain(changes[arm].mean), reverse=True)
    significant = [arm for arm in ranked if changes[arm].is_significant]
    better = [arm for arm in significant if metric.gain(changes[arm].mean) > 0]
    worse = [arm for arm in reversed(significant) if arm not in better]

    def amounts(arms: list[ArmResults]) -> str:
        return listed(
            [f"{_name(a)} at {spell_change(changes[a], metric)}" for a in arms], MAX_NAMED
        )

    if not any(change.mean or change.margin > 0 for change in changes.values()):
        return [f"No arm changes the {measure} at all. Check that training uses the schedule."]
    if all(change.n == 1 for change in changes.values()):
        return [
            f"One seed cannot tell an effect from chance. Against {against} in {measure}: "
            f"{amounts(ranked)}."
        ]
    if len(changes) == 1:
        [(arm, change)] = changes.items()
        verb = "does not differ significantly from"
        if significant:
            verb = "is better than" if better else "is worse than"
        return [f"In {measure}, {_name(arm)} {verb} {against}: {spell_change(change, metric)}."]

    opening = "After Holm's correction,"
    if better:
        count = f"{len(better)} of {len(changes)} arms {'beats' if len(better) == 1 else 'beat'}"
        sentences = [f"{opening} {count} {against} in {measure}: {amounts(better)}."]
    else:
        sentences = [f"{opening} no arm beats {against} in {measure}."]
        if ranked[0] not in worse:
            sentences[0] += f" The nearest is {amounts(ranked[:1])}."
    if worse:
        count = "One arm does" if len(worse) == 1 else f"{len(worse)} arms do"
        sentences.append(f"{count} worse: {amounts(worse)}.")
    return sentences


def _without_baseline(results: Results) -> str:
    metric, arms = results.metric, results.finished_arms
    best = max(arms, key=lambda arm: metric.gain(arm.mean(results.column).mean))
    score = metric.spell(best.mean(results.column).mean)
    subject = "The best arm" if len(arms) > 1 else "The only finished arm"
    return (
        f"{subject} is {_name(best)}, with a {_measure(results)} of {score}. Nothing is tested: "
        "that takes a baseline with the same seeds, which has schedule=none or is named, as in "
        "`early-late report FOLDER baseline=ARM`."
    )


def _at_tuned_values(results: Results) -> list[str]:
    """Where all arms ran at every value, the comparison at the best values is what counts."""
    if results.study.get("key") != results.study.get("tune_key"):
        return []
    changes = tuned_changes(results)
    baseline_was_tuned = any(arm in results.baselines for arm in changes)
    changes = {arm: change for arm, change in changes.items() if change.n}
    if not (baseline_was_tuned and changes):
        return []
    best = max(changes, key=lambda arm: results.metric.gain(changes[arm].mean))
    among = f", the best of {len(changes)} before correction," if len(changes) > 1 else ""
    return [
        f"With {results.study['tune_key']} tuned on validation data, for {results.against} too, "
        f"{_name(best)}{among} changes the {_measure(results)} by "
        f"{spell_change(changes[best], results.metric)}."
    ]


def _gde(results: Results) -> list[str]:
    if not results.is_about_gradients:
        return []
    changes = {arm: early_mean(arm, arm.curve_change("gde")) for arm in results.finished_arms}
    changes = {arm: change for arm, change in changes.items() if change.n}
    if not changes:
        return []
    lowest = min(changes, key=lambda arm: changes[arm].mean)
    which = ", the lowest of any arm" if len(changes) > 1 else ""
    return [
        f"Over the first sixth of the steps, {_name(lowest)} changes the gradient direction error "
        f"by {changes[lowest]:+.3f}{which}."
    ]


def _not_controlled(results: Results) -> str:
    faults = []
    if keys := _changed_with_dropout(results):
        faults.append(f"arms also differ from their baseline in {listed(keys, MAX_NAMED)}")
    if not (results.picks and results.study["tune_key"] in ("optimizer.lr", "lr_factor")):
        faults.append("the learning rate was not tuned for each arm")
    if results.at_best_epoch:
        faults.append(f"the best epoch was chosen on the {results.held_out} set")
    if results.problems:
        faults.append("runs that did not finish are left out")
    if any(run.environment for run in results.runs):
        faults.append("the runs differ in device or library versions")
    faults.append(f"the intervals leave out the {results.held_out} set's sampling error")
    return f"Not controlled: {'; '.join(faults)}."


def _changed_with_dropout(results: Results) -> list[str]:
    """The keys whose effect would pass for that of dropout. Tuning changes its key on purpose."""
    pairs = [
        (arm.settings, arm.baseline.settings)
        for arm in results.arms
        if arm.baseline and arm.schedule != arm.baseline.schedule
    ]
    keys = [key for key in results.varying if key != results.study.get("tune_key")]
    keys = [key for key in keys if not key.startswith(TREATMENT)]
    return [key for key in keys if any(own.get(key) != base.get(key) for own, base in pairs)]


def _measure(results: Results) -> str:
    direction = "" if results.metric.higher_is_better else " (lower is better)"
    return f"{results.held_out} {results.metric.label}{direction}"


def _name(arm: ArmResults) -> str:
    return legend_name(arm) if arm.name == arm.schedule else in_a_sentence(arm.name)
