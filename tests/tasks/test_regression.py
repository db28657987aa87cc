"""Regression and the other metrics, against closed forms."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, first_batch, prepared, summary, trainer_of, write_module
from torch.nn.functional import cross_entropy

from early_late import load_run
from early_late.tasks.classification import Classification

RNG = np.random.default_rng(0)
ARRAYS = ["dataset=arrays", "dataset.path=data.npz", "gde.points=2", "gde.batches=2"]
LINEAR = ["model=linear", "schedule=none", "optimizer.lr=0.05", "optimizer.weight_decay=0"]


@pytest.mark.parametrize("columns", [(), (1,), (2,)])
def test_a_linear_model_finds_least_squares_in_the_targets_own_units(run, columns):
    x = RNG.normal(size=(300, 3)) * [1, 100, 0.01] + [0, 0, 1e6]
    scales = np.array([1000.0, 0.1])[: max(columns, default=1)]
    y = (
        (x - x.mean(0)) / x.std(0) @ RNG.normal(size=(3, 1)) + RNG.normal(size=(300, 1))
    ) * scales + 1e9
    y = y.reshape(300, *columns)
    np.savez("data.npz", x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    run("train", *ARRAYS, *LINEAR, "batch_size=200", "epochs=300", "eval_every=300", "output_dir=o")

    design = np.c_[x - x.mean(0), np.ones(300)]
    expected = (design @ np.linalg.lstsq(design[:200], y[:200], rcond=None)[0])[200:]
    assert summary("o")["test_mse"] == pytest.approx(np.mean((expected - y[200:]) ** 2), rel=1e-3)
    assert summary("o")["trivial"]["test_mse"] == pytest.approx(
        np.mean((y[:200].mean(0) - y[200:]) ** 2), rel=1e-4
    )
    assert (np.abs(load_run("o").predict(x[200:]).numpy() - expected) < 0.01 * scales).all()


def test_a_tables_column(run, refused):
    options = [
        "experiment=penguins",
        "dataset.target=body_mass_g",
        "dataset.features=[species,sex]",
    ]
    assert "task=regression" in refused("train", *options)
    printed = run(
        "train", *options, "task=regression", "task.metric=mae", "epochs=20", "output_dir=o"
    )
    assert "training mean" in printed
    result = summary("o")
    assert 150 < result["test_mae"] < result["trivial"]["test_mae"] / 2  # in grams
    rows = pd.DataFrame({"sex": ["Male", "female"], "species": ["gentoo", "Adelie"]})
    assert load_run("o").predict(rows).tolist() == pytest.approx([5485, 3369], abs=150)
    assert "classification runs only" in refused("prune", "o")


UNET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(in_channels, 8, 2, 2), nn.GELU(), nn.Dropout())
        self.up = nn.ConvTranspose2d(8, out_channels, 2, 2)
        self.skip = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x):
        return self.up(self.down(x)) + self.skip(x)
"""


@pytest.mark.parametrize("with_channels", [True, False])
def test_a_field(run, refused, with_channels):
    x = RNG.normal(size=(120, 2, 4, 6)).astype(np.float32)
    y = np.stack([300 + 50 * x[:, 1], x[:, 0] - x[:, 1]], axis=1) if with_channels else 7 * x[:, 0]
    np.savez("data.npz", x=x, y=y)
    options = [*ARRAYS, "task=regression", f"model._target_={write_module(UNET)}.Net", "epochs=15"]
    run("train", *options, "optimizer.lr=0.05", "output_dir=o")
    assert summary("o")["test_mse"] < 0.01 * summary("o")["trivial"]["test_mse"]
    assert np.abs(load_run("o").predict(x).numpy() - y).mean() < 0.01 * np.abs(y).mean() + 0.2
    assert "the targets have" in refused("train", *options, "+model.out_channels=3")


@pytest.mark.parametrize("metric", ["balanced_accuracy", "top5_accuracy"])
def test_other_metrics_of_classification(run, metric):
    y = RNG.choice(8, 600, p=np.arange(1, 9) / 36)
    x = (np.eye(8)[y] + RNG.normal(size=(600, 8))).astype(np.float32)
    np.savez("data.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])
    run("train", *ARRAYS, *LINEAR, f"task.metric={metric}", "epochs=3", "output_dir=o")
    ranking, labels = load_run("o").predict(x[300:]).argsort(1, descending=True).numpy(), y[300:]
    if metric == "balanced_accuracy":
        expected = np.mean([np.mean(ranking[labels == c, 0] == c) for c in range(8)])
        assert summary("o")["trivial"]["test_balanced_accuracy"] == pytest.approx(100 / 8)
    else:
        expected = np.mean([label in row[:5] for label, row in zip(labels, ranking, strict=True)])
    assert summary("o")[f"test_{metric}"] == pytest.approx(100 * expected)
    majority = np.bincount(y[:300]).argmax()
    assert summary("o")["trivial"]["test_accuracy"] == pytest.approx(
        100 * np.mean(labels == majority)
    )
    assert "accuracy (%) after training" in " ".join(run("report", "o").split())
    assert f"test_{metric}" in next(Path("outputs").glob("*/results.csv")).read_text()


@pytest.mark.parametrize("weights", ["balanced", "[1,2,3,4,5,6,7,8,9,10]"])
def test_class_weights_give_torchs_weighted_mean_however_a_batch_is_cut(weights):
    options = [*TINY, "schedule=none", f"task.class_weights={weights}", "accumulation_steps=3"]
    trainer, plain = (trainer_of(prepared(*options)) for _ in range(2))
    batch = first_batch(trainer.loader)
    trainer.train_step(batch)
    counts = torch.from_numpy(trainer.loader.data.train.targets).bincount()
    weight = 1 / counts if weights == "balanced" else torch.arange(1.0, 11)
    inputs, targets = (torch.cat(parts) for parts in zip(*batch, strict=True))
    cross_entropy(plain.model(inputs), targets, weight).backward()
    torch.testing.assert_close(trainer.model.head.weight.grad, plain.model.head.weight.grad)


@pytest.mark.parametrize("unit", [1e-25, 1e20])
def test_extreme_units(unit):
    x = RNG.normal(size=(50, 2))
    scores = []
    for number, scale in enumerate((1, unit)):
        np.savez(f"{number}.npz", x=x, y=scale * x[:, 0])
        run = prepared("dataset=arrays", f"dataset.path={number}.npz", "task=regression")
        scores.append(run.trivial["test_mse"])
    assert scores[1] / unit**2 == pytest.approx(scores[0], rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_accuracy_is_that_of_argmax_also_in_ties(dtype):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randint(-2, 2, (500, 300), generator=generator).to(dtype)
    targets = torch.where(torch.arange(500) % 2 == 0, logits.argmax(1), 1)
    accuracy = Classification([1] * 300).scores(logits, targets)["accuracy"]
    assert torch.equal(accuracy == 100, logits.argmax(1) == targets)
