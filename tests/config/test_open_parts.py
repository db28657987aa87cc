"""A new schedule, task, optimizer or nested layer needs its own code and YAML, and nothing else."""

import os
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import (
    COMMAND,
    PENGUINS,
    ROOT,
    TINY,
    edit,
    plan_of,
    prepared,
    summary,
    trainer_of,
    write_module,
)

PULSE = """
def pulse(step, rate, period):
    return rate if step % period == 0 else 0.0
"""


@pytest.mark.parametrize("tree", ["ours", "the user's"])
def test_a_new_schedule_is_one_function_and_one_yaml_file(tree):
    environment, flags = dict(os.environ), []
    if tree == "ours":
        without_data = shutil.ignore_patterns("*.npz")
        shutil.copytree(ROOT / "early_late", "copy/early_late", ignore=without_data)
        with Path("copy/early_late/dropout/schedules.py").open("a") as file:
            file.write(PULSE)
        Path("copy/early_late/conf/schedule/pulse.yaml").write_text("period: 2")
        environment["PYTHONPATH"] = str(Path("copy").absolute())
    else:
        Path("mine.py").write_text(PULSE)
        Path("my_conf/schedule").mkdir(parents=True)
        Path("my_conf/schedule/pulse.yaml").write_text("_target_: mine.pulse\nperiod: 2")
        flags = ["--config-dir", "my_conf"]
    study = ["study=rate", "study.key=schedule.period", "study.values=[2,4]", "study.seeds=2"]
    command = [*COMMAND, "sweep", *flags, *PENGUINS, "schedule=pulse", *study, "output_dir=out"]
    subprocess.run([*command, "hydra.launcher.n_jobs=1"], env=environment, check=True)

    table = pd.read_csv("out/results.csv")
    assert table["schedule"].tolist() == ["none"] * 2 + ["pulse"] * 4
    for _, row in table.query("schedule == 'pulse'").iterrows():
        rates = pd.read_csv(f"out/runs/{row['run']}/epochs.csv")["dropout_rate"]
        assert rates.tolist() == pytest.approx([0.1 / row["schedule.period"]] * 3)
    assert Path("out/rate.png").exists()


def test_a_schedule_needs_no_yaml_and_its_arguments_and_code_are_its_identity():
    module = write_module(PULSE)
    options = [*PENGUINS, f"schedule._target_={module}.pulse", "+schedule.period=2"]
    arms = plan_of(*options, "study=rate", "study.values=[0.2]").arms
    assert [arm.run.rate_at(0) for arm in arms] == [0, 0.2]
    assert not any(module in str(value) for value in arms[0].run.identity.values())
    first = prepared(*options).identity
    assert prepared(*options, "schedule.cutoff_epoch=1", "schedule.shape=cosine").identity == first
    edit(f"{module}.py", "def ", "K = 1\ndef ")
    assert prepared(*options).identity != first


@pytest.mark.parametrize(
    ("body", "extra", "message"),
    [
        ("return 0", [], "0 at every step"),
        ("return 20 * rate", [], "probability of dropping"),
        ("return rate / step", [], "division by zero"),
        ("pass", [], "fails"),
        ("return rate", ["+schedule.typo=1"], "Unknown key schedule.typo"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(refused, body, extra, message):
    module = write_module(f"def mine(step, rate): {body}")
    assert message in refused("train", *PENGUINS, f"schedule._target_={module}.mine", *extra)


@pytest.mark.parametrize("key", ["model", "dataset", "+model.act", "+hydra.callbacks.mine"])
def test_a_target_in_a_notebook_is_refused(refused, monkeypatch, key):
    monkeypatch.setattr("__main__.Mine", torch.nn.ReLU, raising=False)
    anything = write_module("def net(**options): pass")
    model = [f"model._target_={anything}.net"] if key == "+model.act" else []
    message = refused("train", *TINY, *model, f"{key}._target_=__main__.Mine")
    assert "notebook" in message
    assert "in a file" in message


def test_nested_targets_are_built_and_their_code_counts():
    layers = write_module("from torch import nn\nclass Square(nn.Softplus): pass\n")
    net = write_module(
        "from torch import nn\n"
        "def net(in_features, act):\n"
        "    return nn.Sequential(nn.Linear(in_features, 3), act, nn.Dropout())\n"
    )
    options = ["experiment=penguins", f"model._target_={net}.net"]
    options += [f"+model.act._target_={layers}.Square", "+model.act.beta=3"]
    run = prepared(*options)
    assert trainer_of(run).model[1].beta == 3
    edit(f"{layers}.py", "pass", "K = 1")
    assert prepared(*options).identity != run.identity


HINGE = """
from torch.nn.functional import multi_margin_loss
from early_late.tasks.metric import LOSS, Metric
from early_late.tasks.task import Task

class Hinge(Task):
    metrics = (Metric("errors", "error rate", higher_is_better=False), LOSS)

    def __init__(self, margin):
        self.margin = margin

    def loss(self, outputs, targets):
        return self.scores(outputs, targets)["loss"].sum(), len(targets)

    def scores(self, outputs, targets):
        losses = multi_margin_loss(outputs, targets, margin=self.margin, reduction="none")
        return {"loss": losses, "errors": (outputs.argmax(1) != targets).float()}
"""


def test_a_users_task_owns_the_loss_and_the_metric(run):
    options = [*PENGUINS, f"task._target_={write_module(HINGE)}.Hinge", "+task.margin=2"]
    printed = run("train", *options, "output_dir=out") + run("evaluate", "out")
    printed += run("report", "out", "output_dir=report") + Path("report/report.html").read_text()
    result, epochs = summary("out"), pd.read_csv("out/epochs.csv")
    assert result["best_test_errors"] == pytest.approx(epochs["test_errors"].min())
    assert result["test_errors"] < 0.3
    assert "accuracy" not in printed.lower() + str(result)


def test_any_optimizer_gets_its_options_and_its_own_defaults():
    options = ["optimizer._target_=torch.optim.RMSprop", "+optimizer.alpha=0.9"]
    trainer = trainer_of(prepared("dataset.train_size=512", *options))
    assert type(trainer.optimizer) is torch.optim.RMSprop
    group = trainer.optimizer.param_groups[0]
    assert (group["alpha"], group["lr"], group["weight_decay"]) == (0.9, 0.01, 0)
    assert trainer.run.identity["optimizer.name"] == "RMSprop"


def test_in_a_grid_each_schedule_takes_the_options_that_it_knows(run, refused):
    Path("conf/schedule").mkdir(parents=True)
    Path("conf/schedule/pulse.yaml").write_text(f"_target_: {write_module(PULSE)}.pulse\nperiod: 2")
    Path("conf/schedule/flat.yaml").write_text("name: early\nshape: constant")
    study = [*PENGUINS, "study=rate", "study.values=[0.2]"]
    both = plan_of(
        *study, "study.schedules=[early,pulse]", "schedule.period=8", config_dir=Path("conf")
    )
    assert [arm.run.identity.get("schedule.period") for arm in both.arms] == [None, None, 8]
    flat = plan_of(*study, "schedule=flat", config_dir=Path("conf"))
    assert flat.arms[1].run.identity["schedule.shape"] == "constant"
    grid = ["train", "-m", "--config-dir", "conf", *PENGUINS, "schedule=none,pulse", "dry_run=true"]
    assert "2 runs to train" in run(*grid, "schedule.period=8")
    assert "Unknown key schedule.perod" in refused(*grid, "schedule.perod=8")
    assert "schedule.cutoff_epoch?" in refused("sweep", *study, "+schedule.cutof_epoch=1")
    assert "comes from the run" in refused(*grid, "schedule.rate=0.5")
    Path("conf/config.yaml").write_text("schedule: pulse")
    assert "schedule=pulse" in refused("sweep", "--config-dir", "conf", *PENGUINS, "study=strategy")
