"""The scores of finished trials. Each version of the user's function gets a folder of its own."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from early_late.base.errors import UserError
from early_late.base.files import make_folder, read_json, replacing, write_json
from early_late.store.folder import FORMAT_VERSION, check_version
from early_late.store.identity import digest, folder_name
from early_late.store.migrations.records import trials_without_list
from early_late.studies.trials import Request, Setting


class ScoreStore:
    """A folder under trials/, with an .npy file for each trial, and trials.json that lists them."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.kind = folder, kind
        index = folder / "trials.json"
        content = read_json(index) if index.exists() else trials_without_list(folder)
        check_version(content, index)
        listed = (Request(Setting(**setting), *rest) for setting, *rest in content["trials"])
        self.requests = [request for request in listed if self._path(request).exists()]
        self.stays_on: list[str] = content["stays_on"]  # what dropped in spite of the schedule

    @classmethod
    def latest(cls, output: Path, kind: str) -> "ScoreStore | None":
        """The newest one that has scores for this kind of dropout."""

        def age(folder: Path) -> tuple[int, float]:
            return _number_of(folder), folder.stat().st_mtime

        stores = (cls(folder, kind) for folder in sorted(output.glob("trials/*/"), key=age)[::-1])
        # Every diagnosis begins with the default setting.
        pattern = f"*-{digest([asdict(Setting()), kind])}.npy"
        return next((store for store in stores if any(store.folder.glob(pattern))), None)

    @classmethod
    def new(cls, output: Path, kind: str) -> "ScoreStore":
        number = max(map(_number_of, output.glob("trials/*/")), default=0) + 1
        return cls(output / "trials" / f"version{number}", kind)

    def load(self, request: Request) -> np.ndarray | None:
        """None for a trial that has not run."""
        path = self._path(request)
        try:
            return np.load(path) if path.exists() else None
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} is damaged. Delete it, to train that trial again.") from error

    def save(self, request: Request, scores: np.ndarray, stays_on: list[str]) -> None:
        """The list comes first, so that a crash leaves no score that it lacks."""
        self.requests.append(request)
        self.stays_on = list(dict.fromkeys([*self.stays_on, *stays_on]))
        trials = [(asdict(setting), seed, split) for setting, seed, split in self.requests]
        content = {"format_version": FORMAT_VERSION, "trials": trials, "stays_on": self.stays_on}
        make_folder(self.folder)
        write_json(self.folder / "trials.json", content)
        with replacing(self._path(request)) as file:
            np.save(file, scores)

    def _path(self, request: Request) -> Path:
        setting, seed, split = request
        key = digest([asdict(setting), self.kind])
        return self.folder / f"{folder_name(split, setting.schedule, f'seed{seed}', key)}.npy"


def _number_of(folder: Path) -> int:
    number = folder.name.removeprefix("version")
    return int(number) if number != folder.name and number.isdecimal() else 0
