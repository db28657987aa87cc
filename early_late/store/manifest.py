"""sweep.json: which study a folder holds, and which runs belong to it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from early_late.base.errors import UserError
from early_late.base.files import read_json, write_json
from early_late.store.folder import FORMAT_VERSION, check_version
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
        write_json(folder / "sweep.json", {"format_version": FORMAT_VERSION} | asdict(self))


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / "sweep.json"
    if not path.is_file():
        return None
    content = read_json(path)
    check_version(content, path)
    content = upgrade_manifest(content, [run.name for run in folder.glob("runs/*-seed*-*")])
    del content["format_version"]
    try:
        return Manifest(**content)
    except TypeError as error:
        raise UserError(f"{path} is damaged. Restore it, or delete it.") from error
