import sys
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import CPU
from hypothesis import HealthCheck, settings

from early_late.base.console import console
from early_late.cli import main as cli
from early_late.data import run_data
from early_late.launch.placing import claim
from early_late.launch.runner import StopRequest, train_runs
from early_late.launch.speed import group_runs
from early_late.report import figures

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tests already run side by side


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_data.forget_data()


@pytest.fixture(autouse=True)
def wide_screen(monkeypatch):
    """So that no phrase that a test looks for is wrapped, here or in a subprocess."""
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setattr(console, "width", 1000)


@pytest.fixture(autouse=True)
def quick_figures(monkeypatch):
    """Embedding fonts and filling pixels take half of a report's time. Subprocesses do both."""
    monkeypatch.setitem(figures.STYLE, "pdf.fonttype", 3)
    monkeypatch.setattr(figures, "DPI", 40)


@pytest.fixture
def run(capsys):
    """Runs a command in this process, checks its exit code, and returns what it printed."""

    def command(*arguments, code=0):
        capsys.readouterr()
        actual = cli.run([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert actual == code, printed.out + printed.err
        return printed.out + printed.err

    return command


@pytest.fixture
def refused(capsys, tmp_path):
    """Checks that a command is refused briefly, and before training. Returns the message."""

    def command(*arguments):
        before = set(tmp_path.rglob("summary.json"))
        capsys.readouterr()
        assert cli.run([str(argument) for argument in arguments]) == 1
        message = capsys.readouterr().err
        assert 1 <= len(message.splitlines()) <= 2, message
        assert set(tmp_path.rglob("summary.json")) == before
        return message

    return command


@pytest.fixture
def unpack_release(empty_folder, monkeypatch):
    """Unpacks the folders of one format version. fixtures/README.md lists them."""

    def unpack(version):
        for module in ("own_net", "own_code", "own_loop"):
            monkeypatch.delitem(sys.modules, module, raising=False)
        with tarfile.open(Path(__file__).parent / f"fixtures/format_{version}.tar.xz") as archive:
            archive.extractall(filter="data")

    return unpack


@pytest.fixture
def no_launcher(monkeypatch):
    """Trains a study's runs in this process, which saves the seconds that workers take to start."""

    def train_all(runs, launcher, title="Training"):
        pending = [run for run in runs if not run.folder.is_final()]
        print(f"{title}: {len(pending)} runs to train")
        for stack in group_runs(pending, workers=1) if pending else []:
            for run in stack:
                claim(run)
            train_runs(stack, CPU, StopRequest(), lambda trainer: None)

    monkeypatch.setattr("early_late.studies.trainer_recipe.train_all", train_all)
    monkeypatch.setattr("early_late.cli.multirun.train_all", train_all)
