"""The pruning methods against closed forms, and the command on real runs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, summary

from early_late.finished.pruning import at_random, by_magnitude, by_sampling

RNG = np.random.default_rng(0)
WEIGHTS, HIDDEN = RNG.normal(size=(3, 12)), RNG.random(12)


def test_the_worked_value():
    weights, hidden = np.array([[1.0, -2.0]]), max(0, 0.5 * 1 + 0)
    rng = np.random.default_rng(0)
    draws = np.array([(weights * by_sampling(weights, 1, rng)).sum() * hidden for _ in range(3000)])
    assert set(draws.round(9)) == {1.5, -1.5}
    assert np.mean(draws < 0) == pytest.approx(2 / 3, abs=0.03)


def errors(method, k):
    rng = np.random.default_rng(k)
    return np.array([WEIGHTS @ (HIDDEN * (method(WEIGHTS, k, rng) - 1)) for _ in range(4000)])


@pytest.mark.parametrize("method", [by_sampling, at_random])
def test_there_is_no_bias(method):
    draws = errors(method, 3)
    assert (np.abs(draws.mean(0)) < 4 * draws.std(0) / len(draws) ** 0.5).all()


@pytest.mark.parametrize("k", [1, 4, 16, 64])
def test_the_mean_squared_error_falls_as_one_over_k(k):
    chances = np.abs(WEIGHTS).sum(0) / np.abs(WEIGHTS).sum()
    variance = ((WEIGHTS * HIDDEN) ** 2 / chances).sum() - ((WEIGHTS @ HIDDEN) ** 2).sum()
    assert (errors(by_sampling, k) ** 2).sum(1).mean() == pytest.approx(variance / k, rel=0.08)


def test_magnitude_keeps_the_largest_outgoing_weights():
    assert by_magnitude(np.array([[1, -3, 2], [0, 0, -2]]), 2, RNG).tolist() == [0, 1, 1]


def test_the_command_draws_a_curve_a_run_and_method_and_leaves_the_runs_alone(run):
    for model in ("mlp", "cnn"):
        run("train", *TINY, f"model={model}", f"output_dir=runs/{model}")
    before = {path: path.read_bytes() for path in Path("runs").glob("*/*")}
    run("prune", "runs/mlp", "runs/cnn", "draws=3", "output_dir=out")
    table = pd.read_csv("out/prune.csv")
    assert len(table.groupby(["run", "method"])) == 6
    whole = table.query("run == 'cnn' and units == 64 and method != 'sampling'")
    assert whole["accuracy"].tolist() == pytest.approx(
        [summary("runs/cnn")["test_accuracy"]] * 2, abs=0.02
    )
    assert Path("out/prune.png").stat().st_size > 10_000
    assert before == {path: path.read_bytes() for path in Path("runs").glob("*/*")}


@pytest.mark.parametrize("model", [["model=linear"], ["model=vit_micro", "model.depth=1"]])
def test_a_model_without_such_a_layer_is_refused(run, refused, model):
    run("train", *TINY, *model, "schedule=none", "epochs=1", "output_dir=out")
    assert "no hidden linear layer" in refused("prune", "out")
