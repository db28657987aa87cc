"""sweep.json: which study a folder holds, and which runs belong to it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from early_late.base.errors import as_user_error
from early_late.store.folder import read_record, write_record
from early_late.store.identity import Identity
from early_late.store.migrations.records import upgrade_manifest


@dataclass
class Manifest:
    study: dict[str, Any] = field(default_factory=dict)
    picks: list[dict[str, Any]] = field(default_factory=list)  # what tuning chose
    runs: list[str] = field(default_factory=list)  # the latest command's, under runs/
    earlier_runs: list[str] = field(default_factory=list)  # those that only earlier commands had
    identity: Identity = field(default_factory=dict)  # as the first command had it
    metric: dict[str, Any] | None = None  # the one that the latest command compared on
    ignore_code_changes: bool = False  # whether the latest command did
    precision_was_auto: bool = False  # in any command

    def write(self, folder: Path) -> None:
        write_record(folder / "sweep.json", asdict(self))


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / "sweep.json"
    if not (content := read_record(path)):
        return None
    content = upgrade_manifest(content, [run.name for run in folder.glob("runs/*-seed*-*")])
    del content["format_version"]
    with as_user_error(f"{path} is damaged", ". Restore it, or delete it."):
        return Manifest(**content)
