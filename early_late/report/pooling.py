"""Which runs count as alike, and the notes on how they differ in code, device and versions."""

from collections import Counter

from early_late.base.errors import listed
from early_late.report.results import ArmResults, RunResult
from early_late.store.folder import PACKAGES
from early_late.store.identity import (
    CODE,
    DATA_LAYOUT,
    MAX_NAMED,
    START,
    TREATMENT,
    Identity,
    changed_code,
    digest,
    is_same_start,
    settings_key,
    without,
)
from early_late.store.migrations.records import fill_in_precision
from early_late.tasks.metric import Metric


def make_comparable(identities: list[Identity], metric: Metric, ignore_code_changes: bool) -> None:
    """Replace the code and the start with short names, which are equal where runs may be pooled."""
    ignored = list(CODE) if ignore_code_changes else []
    if ignore_code_changes and not all(START in identity for identity in identities):
        ignored += [START, DATA_LAYOUT]  # some runs did not record them
    fill_in_precision(identities)
    starts: list[list[float]] = []
    for identity in identities:
        identity["task.metric"] = metric.name  # which one a run chose does not change its training
        for key in ignored:
            identity.pop(key, None)
        for key in CODE:
            if isinstance(identity.get(key), dict):
                identity[key] = digest(identity[key])
        if start := identity.get(START):
            known = next((other for other in starts if is_same_start(other, start)), None)
            if known is None:
                starts.append(start)
            identity[START] = digest(known or start)


def notes_on_code(runs: list[RunResult], ignored: bool) -> list[str]:
    between: dict[str, None] = {}
    first_of: dict[str, Identity] = {}
    for run in runs:
        arm = without(run.identity, "seed", "gde.")
        for code in (without(arm, *TREATMENT), arm):
            first = first_of.setdefault(settings_key(code), code)
            between |= dict.fromkeys(changed_code(first, code))
    within = {name: None for run in runs for name in run.summary.get("ignored_code_changes", [])}
    notes = []
    if pooled := list(within | between if ignored else within):
        notes.append(f"As asked, changes to this code were ignored: {listed(pooled, MAX_NAMED)}.")
    if between and not ignored:
        notes.append(
            f"Runs that differ in this code are kept apart: {listed(list(between), MAX_NAMED)}. "
            "If that changes no result, ignore_code_changes=true pools them."
        )
    return notes


def note_environments(arms: list[ArmResults]) -> list[str]:
    """Where finished runs differ in device or versions, set their `environment` and say so."""
    runs = [run for arm in arms for run in arm.finished.values()]
    places = [place for run in runs for place in _places(run)]
    varying = [key for key in ("device", *PACKAGES) if len({p.get(key) for p in places}) > 1]
    if not varying:
        return []
    for run in runs:
        names = [", ".join(f"{key} {p.get(key, '?')}" for key in varying) for p in _places(run)]
        run.environment = " then ".join(dict.fromkeys(names))
    counts = Counter(run.environment for run in runs)
    note = "; ".join(f"{count} with {name}" for name, count in counts.items()) + "."
    mixed_pairs = [
        seed
        for arm in arms
        if arm.baseline
        for seed in arm.finished.keys() & arm.baseline.finished.keys()
        if arm.by_seed[seed].environment != arm.baseline.by_seed[seed].environment
    ]
    if mixed_pairs:
        note += f" {len(mixed_pairs)} paired differences compare two runs that differ in this too."
    return [f"The runs were not all trained alike: {note}"]


def _places(run: RunResult) -> list[dict[str, str]]:
    """The device and versions that trained it. A run that was resumed elsewhere has several."""
    parts = [*run.summary.get("earlier_versions", []), run.summary]
    return [part.get("versions", {}) | {"device": part.get("device", "?")} for part in parts]
