import copy
import gc
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from helpers import CPU
from hypothesis import HealthCheck, settings

from early_late.base.console import console
from early_late.cli import main as cli
from early_late.config.compose import Composer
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
gc.set_threshold(100_000)  # as the command does


def pytest_collection_finish():
    gc.freeze()  # or every collection would go through all of torch and Transformers


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaks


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
def less_waiting(monkeypatch, request):
    """Rough figures and estimates, and no waiting for the disk. A subprocess gets the real ones."""
    if request.path.name != "test_docs.py":  # whose dry runs are there to take real steps
        monkeypatch.setattr("early_late.launch.estimate._seconds_per_example", lambda *_: 1e-5)
    monkeypatch.setattr("os.fsync", lambda file: None)
    monkeypatch.setattr("early_late.launch.estimate.TIMED_SECONDS", 0)
    monkeypatch.setitem(figures.STYLE, "pdf.fonttype", 3)
    monkeypatch.setattr(figures, "DPI", 40)


@pytest.fixture(scope="session", autouse=True)
def composing_once():
    """Hydra takes a tenth of a second, and many tests have the same overrides and no own files."""
    compose, known = Composer.raw.func, {}

    def raw(composer):
        if composer.config_dir or composer.config_name or "pretrained" in str(composer.overrides):
            return compose(composer)
        key = tuple(composer.overrides)
        if key not in known:
            known[key] = compose(composer)
        return copy.deepcopy(known[key])

    Composer.raw.func = raw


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
    monkeypatch.setattr("early_late.cli.train.train_all", train_all)
