"""`early-late diagnose` with the real trainer: refusals, and what it prints."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import PENGUINS, TINY, prepared, summary, train_in

from early_late.base.console import console
from early_late.report.collect import collect
from early_late.report.curve_figures import draw_training
from early_late.report.main_figure import draw_comparison

pytestmark = pytest.mark.usefixtures("no_launcher")


def table(labels, signal=0.0, name="my data.csv"):
    x = np.random.default_rng(0).normal(size=(len(labels), 2)) + signal * np.c_[labels]
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": np.take(["no", "yes"], labels)}).to_csv(
        name, index=False
    )
    return [
        "dataset=table",
        f"dataset.path={name}",
        "dataset.target=y",
        "model.depth=2",
        "epochs=3",
    ]


@pytest.mark.parametrize(
    ("labels", "reason"),
    [([0, 1] * 10, "too few to tell two settings apart"), ([0] * 990 + [1] * 10, "of one class")],
)
def test_a_held_out_set_that_cannot_tell_is_refused_before_training(refused, labels, reason):
    assert reason in refused("diagnose", *table(labels))


def test_dropout_in_the_head_alone_is_refused_before_training(refused):
    assert "only the model's head" in refused("diagnose", *TINY, "dropout.include=dropouts.5")


def test_a_model_that_learned_nothing_gets_no_verdict(run):
    printed = run("diagnose", *table([0, 0, 0, 1] * 150), "output_dir=out", code=1)
    verdict = json.loads(Path("out/verdict.json").read_text())
    assert (verdict["regime"], verdict["command"]) == (None, None)
    assert "for the majority class" in printed
    assert "+0.00" not in printed
    assert "learned nothing" in Path("out/report.html").read_text()
    assert not Path("out/runs").exists()


def test_what_it_prints_fits_80_columns_and_the_command_can_be_copied(run, refused, monkeypatch):
    monkeypatch.setattr(console, "width", 80)
    options = [*table([0, 1] * 300, signal=1), "task.metric=loss"]
    options += ["dataset.evaluate_on=validation"]  # diagnose chooses this itself
    printed = run("diagnose", *options, "diagnose.max_runs=16", "output_dir=out")
    assert max(map(len, printed.partition("Use:")[0].splitlines())) <= 80
    verdict = json.loads(Path("out/verdict.json").read_text())
    assert verdict["command"].startswith(
        "early-late train dataset=table 'dataset.path=my data.csv'"
    )
    assert "evaluate_on" not in verdict["command"]
    words = shlex.split(printed.partition("Use:")[2])
    assert words == shlex.split(verdict["command"])
    assert "<pre><code>early-late train " in Path("out/report.html").read_text()
    assert len(list(Path("out").rglob("summary.json"))) == verdict["runs"] <= 16

    for part, has_weights in (("tuning", False), ("runs", True)):
        for path in Path("out", part).glob("*/checkpoint.pt"):
            assert ("model" in torch.load(path)) == has_weights
    assert "kept no weights" in refused("evaluate", min(Path("out/tuning").glob("mlp*")))


def test_a_run_without_weights_survives_a_kill_before_its_summary():
    run = prepared(*PENGUINS)
    run.keeps = "scores"
    [folder] = train_in("runs", [run])
    finished = summary(folder)
    (folder / "summary.json").unlink()
    train_in("runs", [run])
    assert summary(folder)["test_loss"] == finished["test_loss"]


def test_a_figure_labels_its_baseline_and_ends_at_100_percent():
    options = [*table([0, 1] * 100, signal=3), "gde.enabled=false", "optimizer.lr=0.003"]
    options[1] = "dataset.path='my data.csv'"
    runs = [
        prepared(*options, f"schedule={s}", f"seed={n}") for s in ("none", "late") for n in (0, 1)
    ]
    for run in runs:
        train_in("out", [run])
    results = collect([Path("out")])
    figure = draw_comparison(results).figure
    assert (
        figure.axes[0].get_xlim()[1] == draw_training(results).figure.axes[0].get_ylim()[1] == 100
    )
    assert [text.get_text() for text in figure.legends[0].texts] == ["baseline: none"]
