"""Which runs count as alike in their code and their start, and what a reader must know of that."""

from typing import Any

from early_late.base.errors import listed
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


def make_comparable(identities: list[Identity], ignore_code_changes: bool) -> None:
    """Replace the code and the start with short names, which are equal where runs may be pooled."""
    ignored = list(CODE) if ignore_code_changes else []
    if ignore_code_changes and not all(START in identity for identity in identities):
        ignored += [START, DATA_LAYOUT]  # an older format recorded neither
    fill_in_precision(identities)
    starts: list[list[float]] = []
    for identity in identities:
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


def notes_on_code(runs: list[tuple[Identity, dict[str, Any]]], ignored: bool) -> list[str]:
    """`runs` has the identity and the summary of each."""
    between: dict[str, None] = {}
    first_of: dict[str, Identity] = {}
    for identity, _ in runs:
        recipe = without(identity, "seed", "gde.", *TREATMENT)
        for code in (recipe, without(identity, "seed", "gde.")):
            first = first_of.setdefault(settings_key(code), code)
            between |= dict.fromkeys(changed_code(first, code))
    within = {name: None for _, summary in runs for name in summary.get("ignored_code_changes", [])}
    notes = []
    if pooled := list(within | between if ignored else within):
        notes.append(f"As asked, changes to this code were ignored: {listed(pooled, MAX_NAMED)}.")
    if between and not ignored:
        notes.append(
            f"Runs that differ in this code are kept apart: {listed(list(between), MAX_NAMED)}. "
            "If that changes no result, ignore_code_changes=true pools them."
        )
    return notes
