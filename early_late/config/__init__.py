"""The typed config: its schema, its checks, and how Hydra composes it."""

from pathlib import Path

GROUPS = ("model", "dataset", "task", "optimizer", "schedule", "experiment", "study")
# A `_target_` of these starts from custom.yaml, and not from the default option's settings.
WITH_CUSTOM = ("model", "dataset", "optimizer")
CONF = Path(__file__).parents[1] / "conf"  # conf/ at the top of a checkout is a link to this


def packaged_options(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))
