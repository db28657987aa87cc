"""The files of one run, apart from its checkpoint and its TensorBoard events."""

import csv
import io
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from early_late.base.errors import UserError, as_user_error
from early_late.base.files import as_json, write_text
from early_late.config.schema import Config
from early_late.store.identity import Identity, digest, refuse_unless_same
from early_late.store.migrations.records import (
    NEW_GRADIENT_COLUMNS,
    upgrade_description,
    upgrade_gradient_row,
    upgrade_identity,
)
from early_late.tasks.metric import Metric

FORMAT_VERSION = 3
FINAL = ("finished", "diverged")  # never trained again
# Those that do the arithmetic, whose versions a summary records and a report compares.
PACKAGES = ("early-late", "torch", "torchvision", "timm", "numpy")
RUN_FILES = ["config.yaml", "summary.json", "checkpoint.pt", "sweep.json", "train.log"]
RUN_FILES += ["epochs.csv", "gradients.csv", "layers.csv", "split.npz", "events.out.tfevents.*"]
GRADIENT_COLUMNS = [
    *("step", "dropout_rate", "gde", "gdv", "gradient_norm", "distance", "gde_masks_off"),
    *NEW_GRADIENT_COLUMNS,
]
Row = dict[str, float]


def metric_columns(metrics: list[Metric]) -> list[str]:
    return [f"{split}_{metric.name}" for split in ("train", "test") for metric in metrics]


def columns_of(file: str, metrics: list[Metric]) -> list[str]:
    if file == "gradients.csv":
        return GRADIENT_COLUMNS
    if file == "layers.csv":
        return ["step", "layer", "gde", "gdv", "share"]
    return ["epoch", "dropout_rate", "lr", *metric_columns(metrics)]


def check_version(content: Any, path: Path) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by early-late: it has no format_version.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {version}, and this early-late reads up to "
            f"{FORMAT_VERSION}. Upgrade early-late to open it."
        )


def read_record(path: Path, *required: str) -> dict[str, Any]:
    """One of our JSON files, which has at least these keys. Empty if there is no such file."""
    if not path.is_file():
        return {}
    with as_user_error(f"{path} is damaged", ". Restore it, or delete it."):
        content = json.loads(path.read_bytes())
        check_version(content, path)
        if missing := set(required) - content.keys():
            raise ValueError(f"it has no {min(missing)}")
    return content


def write_record(path: Path, content: dict[str, Any]) -> None:
    write_text(path, as_json({"format_version": FORMAT_VERSION} | content))


@contextmanager
def locked(folder: Path, wait_seconds: float = 3) -> Iterator[None]:
    """The system frees the lock when its process dies, so a killed run leaves none behind."""
    path = folder / ".lock"
    if path.exists() and path.stat().st_size:  # ours is empty, and locking would empty theirs
        raise UserError(f"{path} is another program's file. Choose another output_dir.")
    lock = FileLock(path)
    try:
        lock.acquire(timeout=wait_seconds)
    except Timeout:
        raise UserError(
            f"Another process is writing to {folder}. Wait for it to end, or stop it."
        ) from None
    try:
        for leftover in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
            leftover.unlink()
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def split(self) -> Path:
        return self.path / "split.npz"

    @property
    def scores(self) -> Path:
        """Of a trial of the user's own loop, which has no checkpoint."""
        return self.path / "scores.npy"

    def description(self) -> dict[str, Any]:
        """The `identity`, the model's `label` and the `metrics`. Empty if no run lives here."""
        content = read_record(self.path / "identity.json", "label", "identity")
        return upgrade_description(content) if content else {}

    def metrics(self) -> list[Metric]:
        """Those that the run logs."""
        return [Metric(**metric) for metric in self.description().get("metrics", [])]

    def data_name(self) -> str:
        """The name of the user's folder or file of data. Empty if the config gives none."""
        with suppress(OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
            dataset = yaml.safe_load((self.path / "config.yaml").read_bytes())["dataset"]
            return Path(dataset["root"] or dataset["path"]).name.removeprefix("package:")
        return ""

    def identity_hash(self) -> str:
        """That of the run as it began, even if other code has carried it on since."""
        return digest(self.description()["identity"])

    def summary(self) -> dict[str, Any]:
        return read_record(self.path / "summary.json", "status") or {"status": "missing"}

    def is_final(self) -> bool:
        return self.summary()["status"] in FINAL

    def is_busy(self) -> bool:
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except Timeout:
            return True

    def identity_beside(self, today: Identity) -> Identity:
        """The run's identity, such that any difference from `today` is a real one."""
        return upgrade_identity(self.description()["identity"], self.summary(), today)

    def check_free_for(self, identity: Identity, ignore_code_changes: bool) -> bool:
        """Refuse a folder that holds anything else. Returns whether it is this run's already."""
        if self.description():
            refuse_unless_same(
                self.path, self.identity_beside(identity), identity, ignore_code_changes
            )
            return True
        for pattern in RUN_FILES:
            if found := next(self.path.glob(pattern), None):
                raise UserError(
                    f"{self.path} holds a {found.name} that is not this run's. "
                    "Choose another output_dir."
                )
        return False

    def write_description(
        self, label: str, metrics: list[Metric], identity: Identity, **more: Any
    ) -> None:
        content = {"label": label, "metrics": list(map(asdict, metrics)), "identity": identity}
        write_record(self.path / "identity.json", content | more)

    def write_config(self, config: Config) -> None:
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)  # five times as fast, where present
        text = yaml.dump(config.as_tree(), Dumper=dumper, sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_record(self.path / "summary.json", summary)

    def write_rows(self, name: str, rows: list[Row], metrics: list[Metric]) -> None:
        # The csv module, because importing pandas would cost every worker a third of a second.
        text = io.StringIO()
        writer = csv.DictWriter(text, columns_of(name, metrics), math.nan, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.path / name, text.getvalue())

    def read_rows(self, name: str, metrics: list[Metric]) -> list[Row]:
        path = self.path / name
        try:
            text = path.read_text(encoding="utf-8-sig")
            if not text.endswith("\n"):  # a number that lost its last digits would still be read
                raise ValueError("The last line is cut off.")
            rows = map(upgrade_gradient_row, csv.DictReader(io.StringIO(text)))
            return [{key: float(row[key]) for key in columns_of(name, metrics)} for row in rows]
        except (OSError, ValueError, TypeError, KeyError, csv.Error) as error:
            raise UserError(f"{path} is missing or damaged.") from error

    def note(self, *lines: str) -> None:
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in lines)

    def mark_failed(self, reason: str, details: str = "") -> None:
        self.note(details or reason)
        self.write_summary(self.summary() | {"status": "failed", "error": reason})
