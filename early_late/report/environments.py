"""Where runs were trained, and what a reader must know when that differs between them."""

from collections import Counter
from typing import Any

from early_late.store.folder import PACKAGES

Summary = dict[str, Any]


def describe_environments(summaries: list[Summary]) -> list[str]:
    """For each run, what sets its device and versions apart. All are empty if nothing does."""
    # A run that was resumed elsewhere has several parts.
    runs = [[*summary.get("earlier_versions", []), summary] for summary in summaries]
    facts = [[_facts(part) for part in parts] for parts in runs]
    all_parts = [part for parts in facts for part in parts]
    varying = [key for key in ("device", *PACKAGES) if len({part[key] for part in all_parts}) > 1]

    def spelled(part: dict[str, str]) -> str:
        return ", ".join(f"{key} {part[key]}" for key in varying)

    return [" then ".join(dict.fromkeys(map(spelled, parts))) for parts in facts]


def environment_note(environments: list[str], mixed_pairs: int) -> str:
    counts = "; ".join(f"{count} with {name}" for name, count in Counter(environments).items())
    note = f"The runs were not all trained alike: {counts}."
    if mixed_pairs:
        note += f" {mixed_pairs} paired differences compare two runs that differ in this too."
    return note


def _facts(summary: Summary) -> dict[str, str]:
    versions = summary.get("versions", {})
    return {"device": summary.get("device", "?")} | {
        key: versions.get(key, "?") for key in PACKAGES
    }
