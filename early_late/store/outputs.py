"""Tables and figures, in a folder that may hold the user's own files too."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from early_late.base.errors import UserError
from early_late.base.files import make_folder, replacing
from early_late.store.identity import folder_name

TENSORBOARD = "tensorboard"  # the folder, in a report's
EARLIER_REPORTS = "earlier_reports"  # of an own loop, from before it was edited
FIGURES = (
    "layers",
    "curves",
    "gradients",
    "gde_parts",
    "paper_cutoff",
    "paper_gde",
)  # beside the main one


@dataclass(frozen=True)
class Outputs:
    """The files that one command writes.

    A hidden file lists the hash of everything that the command wrote here. Only a file with such a
    hash is ever replaced or removed, so a table that the user has edited counts as theirs.
    """

    folder: Path
    command: str

    def foreign(self, names: Iterable[str]) -> list[str]:
        """Those of the names that someone else's files have."""
        ours = self._ours()
        return [name for name in names if (self.folder / name).exists() and name not in ours]

    def check(self, names: Iterable[str]) -> None:
        if foreign := self.foreign(names):
            raise UserError(
                f"{self.folder} holds other results ({', '.join(foreign)}), which would be "
                "replaced. Move them, or choose another output_dir."
            )

    def write(self, contents: dict[str, bytes]) -> None:
        """Write these files, and remove those of earlier calls that are not among them."""
        self.check(contents)
        make_folder(self.folder)
        outdated = self._ours() - contents.keys()
        # The list comes first, so that a crash never leaves a file of ours that it lacks.
        with self._hash_list.open("a", encoding="utf-8") as file:
            file.writelines(f"{_sha256(content)} {name}\n" for name, content in contents.items())
        for name, content in contents.items():
            make_folder((self.folder / name).parent)
            with replacing(self.folder / name) as target:
                target.write(content)
        self._delete(outdated)

    def remove(self) -> None:
        self._delete(self._ours())

    def move_to(self, folder: Path) -> None:
        if ours := self._ours():
            contents = {name: (self.folder / name).read_bytes() for name in ours}
            Outputs(folder, self.command).write(contents)
            self._delete(ours)

    def _delete(self, names: set[str]) -> None:
        for name in names:
            (self.folder / name).unlink()
            for parent in Path(name).parents[:-1]:
                if not any((self.folder / parent).iterdir()):
                    (self.folder / parent).rmdir()

    @property
    def _hash_list(self) -> Path:
        return self.folder / f".early-late-{self.command}"

    def _ours(self) -> set[str]:
        if not self._hash_list.is_file():
            return set()
        lines = set(self._hash_list.read_text(encoding="utf-8", errors="replace").splitlines())
        listed = {line.partition(" ")[2] for line in lines}
        paths = [*self.folder.iterdir(), *self.folder.glob(f"{TENSORBOARD}/*/*")]
        files = {path.relative_to(self.folder).as_posix(): path for path in paths if path.is_file()}
        present = listed & files.keys()
        return {name for name in present if f"{_sha256(files[name].read_bytes())} {name}" in lines}


def report_files(study_name: str) -> list[str]:
    """Every file that a report may write, but for TensorBoard's, whose names hold their hash."""
    figures = (main_figure(study_name), *FIGURES)
    images = [f"{figure}.{suffix}" for figure in figures for suffix in ("png", "pdf")]
    return ["results.csv", "table.md", "table.tex", "report.html", *images]


def main_figure(study_name: str) -> str:
    """A study's figure has the study's name, unless another figure has that."""
    return "comparison" if study_name in ("", *FIGURES) else folder_name(study_name)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
