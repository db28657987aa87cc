"""A run's identity follows the code that decides it."""

import importlib
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    COMMAND,
    PENGUINS,
    ROOT,
    StopAfter,
    assert_same_run,
    assert_same_weights,
    edit,
    prepared,
    summary,
    train_in,
    write_module,
)

from early_late.base.errors import Stopped, UserError
from early_late.data import holding_out as splitting
from early_late.data import run_data
from early_late.report.collect import collect
from early_late.store.hashes import code_hash
from early_late.store.identity import changed_keys

MODEL = """
import importlib, importlib.util, sys
from torch import nn
{top}

class Net(nn.Sequential):
    def __init__(self, in_features, num_classes):
        super().__init__(nn.Linear(in_features, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))
        {init}

    def forward(self, x):
        {forward}
        return super().forward(x)
"""
FROM_A_PATH = """
spec = importlib.util.spec_from_file_location("anything", "lib/HELPER.py")
helper = importlib.util.module_from_spec(spec)
spec.loader.exec_module(helper)
"""


def write_model(top="", init="", forward=""):
    """Returns the model's override and its helper's file. Their names are new to this process."""
    model, helper = (f"m{uuid.uuid4().hex}" for _ in range(2))
    text = MODEL.format(top=top, init=init, forward=forward)
    Path(f"{model}.py").write_text(text.replace("HELPER", helper))
    Path("lib").mkdir()
    Path(f"lib/{helper}.py").write_text("from torch import nn\nclass Layer(nn.ReLU): pass\nK = 1\n")
    return ["experiment=penguins", "epochs=3", f"model._target_={model}.Net"], Path(
        f"lib/{helper}.py"
    )


def file_of(options):
    return f"{options[-1].partition('=')[2].partition('.')[0]}.py"


@pytest.mark.parametrize(
    "parts",
    [
        {"top": "sys.path.append('lib')\nfrom HELPER import K"},
        {"top": "sys.path.insert(0, 'lib')\nfrom HELPER import K\nsys.path.pop(0)"},
        {"top": "sys.path.append('lib')", "forward": "if len(x) > 999: import HELPER"},
        {"top": "sys.path.append('lib')\nhelper = importlib.import_module('HELPER')"},
        {
            "top": "sys.path.append('lib')",
            "init": "self.append(importlib.import_module('HELPER').Layer())",
        },
        {"top": FROM_A_PATH},
    ],
)
def test_an_edit_to_a_helper_makes_a_new_run_however_it_is_imported(monkeypatch, parts):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.path_importer_cache, "lib", raising=False)
    options, helper = write_model(**parts)
    first = prepared(*options).identity
    Path("lib/unused.py").write_text("K = 5")
    assert prepared(*options).identity == first
    edit(helper, "K = 1", "K = 2")
    assert prepared(*options).identity != first


def test_relative_imports_count_before_they_have_run():
    package = Path(f"p{uuid.uuid4().hex}")
    (package / "parts").mkdir(parents=True)
    late = "if len(x) > 999: from .parts import first"
    (package / "net.py").write_text(MODEL.format(top="", init="", forward=late))
    (package / "parts/first.py").write_text("from ..second import K")
    (package / "second.py").write_text("K = 1")
    (package / "unused.py").write_text("K = 1")
    options = ["experiment=penguins", f"model._target_={package}.net.Net"]
    before = prepared(*options).identity
    assert set(before["model_source"]) == {"net.py", "parts/first.py", "second.py"}
    for name in ("parts.first", "unused"):
        importlib.import_module(f"{package}.{name}")
    assert prepared(*options).identity == before


def test_a_reinstalled_package_of_the_users_makes_a_new_run(monkeypatch):
    package = Path("site-packages", f"p{uuid.uuid4().hex}")
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(MODEL.format(top="from . import k", init="", forward=""))
    monkeypatch.syspath_prepend(package.parent)
    identities = []
    (package / "k.py").write_text("K = 0")
    for value in (1, 2):
        edit(package / "k.py", f"K = {value - 1}", f"K = {value}")
        identities.append(
            prepared("experiment=penguins", f"model._target_={package.name}.Net").identity
        )
    assert identities[0] != identities[1]


def test_our_own_code_counts_without_its_comments_and_a_run_can_go_on_after_an_edit():
    for name in ("early_late", "conf"):
        shutil.copytree(ROOT / name, f"copy/{name}", ignore=shutil.ignore_patterns("*.npz"))

    def train(*arguments):
        environment = os.environ | {"PYTHONPATH": str(Path("copy").absolute())}
        options = {"env": environment, "capture_output": True, "text": True, "check": True}
        return subprocess.run([*COMMAND, "train", *arguments], **options).stdout

    unfinished = prepared(*PENGUINS)
    with pytest.raises(Stopped):
        train_in("outputs", [unfinished], stop=StopAfter(15))
    edit("copy/early_late/report/figures.py", "import ", "K = 1\nimport ")
    edit("copy/early_late/training/trainer.py", "The training loop:", "A new docstring.")
    edit("copy/early_late/training/trainer.py", "class Trainer", "# A comment.\nclass Trainer")
    edit("copy/early_late/dropout/schedules.py", "SHAPES =", "K = 1\nSHAPES =")
    assert "Resuming" in train(*PENGUINS, "ignore_code_changes=true")
    result = summary(unfinished.folder.path)
    assert result["ignored_code_changes"] == ["early_late/dropout/schedules.py"]
    assert (unfinished.folder.path / "train.log").read_text().count("a stack") == 2


def test_comments_docstrings_and_layout_do_not_count():
    options, _ = write_model()
    first = prepared(*options).identity
    edit(
        file_of(options),
        "class Net(nn.Sequential):",
        'class Net(\n  nn.Sequential):  # A.\n    "B."',
    )
    assert prepared(*options).identity == first


def test_an_edit_from_one_empty_value_to_another_counts():
    hashes = set()
    values = ["None", "False", "0", "0.0", "''"]
    for value in values:
        for code in (f"x = {value}", f"match x:\n  case {value}: pass"):
            Path("edited.py").write_text(code)
            hashes.add(code_hash(Path("edited.py")))
    assert len(hashes) == 2 * len(values)


def test_when_only_code_differs_the_files_are_named_and_the_run_can_go_on(run, refused):
    options, _ = write_model()
    [whole] = train_in("whole", [prepared(*options)])
    with pytest.raises(Stopped):
        train_in("outputs", [stopped := prepared(*options)], stop=StopAfter(15))
    edit(file_of(options), "class Net", "K = 1\nclass Net")
    in_place = f"output_dir={stopped.folder.path}"
    assert f"only in code: {file_of(options)}." in refused("train", *options, in_place)
    printed = run("train", *options, "dry_run=true")
    assert f"differs in {file_of(options)}. To carry that on" in printed
    assert "Resuming" in run("train", *options, "ignore_code_changes=true")
    assert_same_run(whole, stopped.folder.path)
    assert summary(stopped.folder.path)["ignored_code_changes"] == [file_of(options)]


@pytest.mark.usefixtures("no_launcher")
def test_a_sweep_pools_runs_of_other_code_only_if_asked_and_says_so(run, refused):
    options, _ = write_model()
    sweep = ["sweep", *options, "study.values=[1]", "study.references=[none]", "gde.enabled=false"]
    run(*sweep, "study.seeds=1")
    [folder] = Path("outputs").iterdir()
    edit(file_of(options), "class Net", "K = 1\nclass Net")
    assert "ignore_code_changes" in refused(*sweep, f"output_dir={folder}")
    printed = run(*sweep, "study.seeds=2", "ignore_code_changes=true")
    assert "2 runs to train" in printed
    assert f"changes to this code were ignored: {file_of(options)}" in printed
    assert len(pd.read_csv(folder / "results.csv").groupby("schedule")) == 2
    assert "kept apart" in run("report", folder / "runs", "output_dir=apart")
    assert "ignored" in run("report", folder / "runs", "ignore_code_changes=true", "output_dir=one")
    assert [len(collect([folder / "runs"], ignore).arms) for ignore in (False, True)] == [4, 2]


@pytest.mark.parametrize(
    "parts",
    [
        {"forward": "x = x * float(open('value.txt').read())"},
        {"forward": "x = x * (float(open('value.txt').read()) if self.training else 1)"},
        {"init": "self[0].bias.data += float(open('value.txt').read()); self[3].weight.data *= 0"},
    ],
    ids=["always", "in training", "behind a head of zeros"],
)
def test_a_file_that_the_model_reads_makes_a_new_run_whatever_is_ignored(run, refused, parts):
    options = [*write_model(**parts)[0], "ignore_code_changes=true", "gde.enabled=false"]
    Path("value.txt").write_text("1")
    run("train", *options)
    [first] = Path("outputs").iterdir()
    Path("value.txt").write_text("1.000001")  # as on a machine that rounds otherwise
    assert "done already" in run("train", *options)
    Path("value.txt").write_text("2")
    assert "gives before training" in refused("train", *options, f"output_dir={first}")
    assert "Starting anew" in run("train", *options)
    assert len(collect([Path("outputs")], ignore_code_changes=True).arms) == 2


def test_a_worker_refuses_a_model_that_starts_otherwise_than_in_the_parent():
    options, _ = write_model(forward="x = x * float(open('value.txt').read())")
    Path("value.txt").write_text("1")
    planned = prepared(*options)
    Path("value.txt").write_text("2")
    with pytest.raises(UserError, match="gives before training changed"):
        train_in("runs", [planned])


def test_what_a_file_draws_as_it_is_imported_is_the_same_in_every_process():
    options, _ = write_model(top="import torch\nB = torch.randn(2)", forward="x = x * B")
    planned = prepared(*options)
    [whole] = train_in("whole", [planned])
    with pytest.raises(Stopped):
        train_in("resumed", [planned], stop=StopAfter(15))
    command = [*COMMAND, "train", *options, f"output_dir={planned.folder.path}"]
    subprocess.run(command, check=True)
    assert_same_run(whole, planned.folder.path)


def test_a_file_that_is_saved_while_the_data_loads_is_refused(refused):
    name = write_module(
        "import time, torch\n"
        "def load():\n"
        "    time.sleep(0.02)\n"
        "    open(__file__, 'a').write('K = 1')\n"
        "    return torch.utils.data.TensorDataset(torch.randn(50, 2), torch.arange(50) % 2)\n"
    )
    assert f"{name}.py was saved after" in refused("train", f"dataset._target_={name}.load")


def test_the_classes_names_and_the_shapes_belong_to_the_data():
    x, y = np.random.default_rng(0).normal(size=(40, 12)), np.arange(40) % 2
    identities = []
    for inputs, names in ((x, "ab"), (x.reshape(40, 3, 4), "ab"), (x, "cd")):
        np.savez("data.npz", x=inputs, y=np.array(list(names))[y])
        run_data.forget_data()
        identities.append(prepared("dataset=arrays", "dataset.path=data.npz").identity)
    assert [changed_keys(identities[0], other)[0] for other in identities[1:]] == [
        "data_layout"
    ] * 2


@pytest.mark.parametrize("split", ["test", "validation"])
def test_a_run_keeps_its_split_when_splitting_changes(run, monkeypatch, split):
    options = [*PENGUINS, f"dataset.evaluate_on={split}"]
    planned = prepared(*options)
    [whole] = train_in("whole", [planned])
    with pytest.raises(Stopped):
        train_in("resumed", [planned], stop=StopAfter(15))
    stratified = splitting.stratified
    monkeypatch.setattr(splitting, "stratified", lambda y, size, seed: stratified(y, size, 7))
    run_data.forget_data()
    assert prepared(*options).identity["data"] != planned.identity["data"]
    assert f"{summary(whole)['test_loss']:.4f}" in run("evaluate", whole)
    run("train", *options, f"output_dir={planned.folder.path}")
    assert_same_run(whole, planned.folder.path)


def test_evaluate_and_prune_refuse_a_model_that_no_longer_measures_the_same(run, refused):
    options, _ = write_model(forward="x = x * float(open('scale.txt').read())")
    Path("scale.txt").write_text("1")
    run("train", *options, "output_dir=out")
    run("evaluate", "out")
    Path("scale.txt").write_text("-1")
    for command in ("evaluate", "prune"):
        assert f"recorded {summary('out')['test_accuracy']:.2f}%" in refused(command, "out")


@pytest.mark.parametrize(
    "parts",
    [
        {
            "init": "self.register_buffer('seen', self[0].bias.data[0] * 0, persistent=False)",
            "forward": "self.seen += 0.02 if self.training else 0; x = x + self.seen",
        },
        {"forward": "x = x + x.new_empty(x.shape).normal_()"},
        {
            "init": "self.register_buffer('one', None)",
            "forward": "self.one = x[0] if self.one is None else self.one; x = x * self.one",
        },
        {"init": "self.dropout = 0.5", "forward": "x = nn.functional.dropout(x, self.dropout)"},
    ],
    ids=[
        "a buffer outside the state_dict",
        "noise in eval mode",
        "a buffer filled later",
        "dropout in eval mode",
    ],
)
def test_such_a_model_resumes_and_evaluates_exactly(run, parts):
    planned = prepared(*write_model(**parts)[0], "schedule=standard")
    [whole] = train_in("whole", [planned])
    with pytest.raises(Stopped):
        train_in("resumed", [planned], stop=StopAfter(25))
    assert_same_run(whole, *train_in("resumed", [planned]))
    assert f"{summary(whole)['test_loss']:.4f}" in run("evaluate", whole)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"top": "FIRST = nn.Linear(2, 8)", "init": "self[0] = FIRST"}, "share weights"),
        ({"top": "NORM = nn.BatchNorm1d(8, affine=False)", "init": "self[1] = NORM"}, "share"),
        ({"top": "import secrets", "init": "self[0].bias.data += secrets.randbits(30)"}, "differ"),
        ({"init": "self.n = 0", "forward": "self.n += 1; x = x * min(1, self.n / 40)"}, "outside"),
        ({"init": "self.n = 0", "forward": "self.n += 1; x = x * (self.n < 500)"}, "outside"),
        ({"top": "SEEN = []", "forward": "SEEN.append(1); x = x + len(SEEN)"}, "outside"),
        ({"forward": "self.late = nn.Parameter(x.new_ones(1))"}, "does not load into a new one"),
    ],
)
def test_a_model_whose_runs_could_not_be_compared_is_refused(refused, parts, message):
    assert message in refused("train", *write_model(**parts)[0])


@pytest.mark.parametrize(
    "parts",
    [
        {"init": "self.n = 0", "forward": "self.n += 1"},
        {"top": "FIRST = nn.Linear(2, 8).requires_grad_(False)", "init": "self[0] = FIRST"},
        {"forward": "self[0].bias.data.mul_(0.99 if self.training else 1)"},
        {
            "top": "import torch",
            "init": "self.turn = nn.Parameter(torch.randn(2, dtype=torch.complex64))",
            "forward": "x = (x * self.turn).abs()",
        },
    ],
    ids=["an unused counter", "a shared frozen layer", "weights that a pass moves", "complex"],
)
def test_such_a_model_trains_the_same_with_and_without_the_probe(run, parts):
    options, _ = write_model(**parts)
    for enabled in (True, False):
        run("train", *options, f"gde.enabled={enabled}", f"output_dir={enabled}")
    assert_same_weights("True", "False")
