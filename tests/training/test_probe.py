"""The probe's sample of the training set, its defaults, and the cosine between steps."""

import copy
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import PENGUINS, TINY, StopAfter, assert_same_run, prepared, train_in, trainer_of
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

from early_late.base.errors import Stopped
from early_late.gradients.statistics import Sample
from early_late.training.probe import describe_probe


def test_over_all_samples_the_corrected_squared_norm_is_exactly_right():
    gradients = torch.from_numpy(np.random.default_rng(0).normal(1, 0.5, size=(7, 20)))
    estimates = []
    for chosen in itertools.combinations(gradients, 3):
        sample = Sample()
        for gradient in chosen:
            sample.add(gradient, 16)
        estimates.append(sample.reference(3 / 7).norm ** 2)
    assert np.mean(estimates) == pytest.approx(gradients.mean(0).norm().item() ** 2)


def test_parts_count_by_their_weights():
    sample = Sample()
    sample.add(torch.tensor([4.0, 0]), 3)
    sample.add(torch.tensor([0.0, 4]), 1)
    reference = sample.reference(0.5)
    assert reference.gradient.tolist() == [3, 1]
    assert reference.variance == pytest.approx((9 * 2 + 1 * 18) / 4**2 * 2 * 0.5)


def with_batch_norm():
    layers = [nn.Conv2d(1, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(144, 10))


def trained_for(steps, *overrides):
    trainer = trainer_of(prepared("schedule=none", *overrides))
    batches = trainer.loader.training_batches(0)
    for _ in range(steps):
        trainer.train_step(next(batches))
    return trainer


def measure_with(trainer, reference_size, position):
    """The position decides the examples. The weights stay the same."""
    config = trainer.run.config
    config.gde = replace(config.gde, reference_size=reference_size)
    return trainer.probe.measure(position)[0]


@pytest.mark.parametrize(
    "options",
    [
        "model=mlp model.depth=2",
        "model._target_=test_probe.with_batch_norm",
        "experiment=language model.depth=1 model.width=16 dataset.context=8",
    ],
)
def test_a_sample_gives_the_whole_sets_gde_where_an_uncorrected_one_would_not(options, monkeypatch):
    small = ["dataset.train_size=512", "batch_size=16", "gde.batches=6", "epochs=10"]
    trainer = trained_for(30, *options.split(), *small)

    def mean_gde(reference_size, positions):
        return np.mean([measure_with(trainer, reference_size, at)["gde"] for at in positions])

    positions = range(12)  # each has the same mini-batches in all three
    whole, corrected = mean_gde("all", positions), mean_gde(128, positions)
    reference = Sample.reference
    monkeypatch.setattr(Sample, "reference", lambda sample, share: reference(sample, 1.0))
    uncorrected = mean_gde(128, positions)
    print(f"whole {whole:.4f}, corrected {corrected:.4f}, uncorrected {uncorrected:.4f}")
    assert abs(corrected - whole) < min(0.01, (uncorrected - whole) / 2)


def test_the_default_sample_grows_only_where_the_gradient_is_weak():
    options = ["model=linear", "dataset.train_size=4096", "batch_size=16", "gde.batches=4"]
    untrained, converged = (trained_for(steps, *options, "epochs=2") for steps in (0, 500))
    assert measure_with(untrained, None, 0)["reference_size"] == 8 * 16
    assert measure_with(converged, None, 0)["reference_size"] == 4 * 8 * 16
    assert measure_with(converged, 100, 0)["reference_size"] == 100
    assert measure_with(converged, "all", 0)["reference_size"] == 4096


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", (10, 16, "all")),
        ("experiment=penguins", (10, 16, "all")),
        ("model=cnn", (10, 16, None)),
        ("model=cnn epochs=300", (10, 16, "all")),
        ("model=cnn epochs=2", (4, 4, None)),
        ("model=cnn epochs=2 gde.points=40", (40, 16, None)),
        ("model=cnn epochs=2 gde.reference_size=all", (4, 4, "all")),
        ("model=cnn epochs=50 dataset.train_size=2000", (10, 8, "all")),
    ],
)
def test_the_defaults_follow_the_size_of_the_run(options, expected):
    gde = prepared(*options.split()).config.gde
    assert (gde.points, gde.batches, gde.reference_size) == expected


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_every_takes_the_place_of_the_log_spaced_points(model):
    run = prepared(*TINY, f"model={model}", "gde.every=8", "gde.cosine=true")  # 24 steps
    [folder] = train_in("runs", [run])
    rows = pd.read_csv(folder / "gradients.csv")
    assert rows["step"].tolist() == [0, 8, 16]
    assert rows["whole_set_cosine"].notna().tolist() == [False, True, True]
    assert "GDE at 3 points" in describe_probe(run)[0]


@pytest.mark.parametrize("options", ["gde.every=24", "gde.every=1 epochs=2000", "gde.every=0"])
def test_an_interval_that_gives_too_few_or_too_many_points_is_refused(refused, options):
    assert "gde.every" in refused("train", *TINY, *options.split())


def test_only_a_run_that_measures_gradients_describes_that():
    run = prepared(*PENGUINS)
    [line] = describe_probe(run)
    assert line == "GDE at 2 points: 2 mini-batches against the whole training set."
    assert "GDE" not in str(run.notes)
    unmeasured = run.with_seed(1, probe=False)
    assert describe_probe(unmeasured) == []
    logs = [train_in("runs", [each])[0] / "train.log" for each in (run, unmeasured)]
    assert [line in log.read_text() for log in logs] == [True, False]


def test_a_reference_size_that_is_no_count_is_refused(refused):
    assert "or all" in refused("train", "gde.reference_size=whole")


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_the_cosine_compares_whole_set_gradients_one_step_apart(model):
    run = prepared(*TINY, f"model={model}", "schedule=standard", "gde.cosine=true")
    gradients = {}

    def note_gradient(trainer):
        [(inputs, targets)] = trainer.loader.plain(trainer.loader.data.train, [np.arange(512)])
        plain = copy.deepcopy(trainer.model).eval()
        parts = torch.autograd.grad(cross_entropy(plain(inputs), targets), [*plain.parameters()])
        gradients[trainer.step] = torch.cat([part.flatten() for part in parts])

    [folder] = train_in("whole", [run], note_gradient)
    first, *rows = pd.read_csv(folder / "gradients.csv").itertuples()
    assert np.isnan(first.whole_set_cosine)
    assert len(rows) == 2
    for row in rows:
        before, now = gradients[row.step - 1], gradients[row.step]
        expected = cosine_similarity(before, now, 0).item()
        assert row.whole_set_cosine == pytest.approx(expected, abs=1e-4)
        assert row.whole_set_norm == pytest.approx(now.norm().item(), rel=1e-4)

    stop = StopAfter(1000)

    def stop_just_before_the_last_point(trainer):
        stop.looks = 0 if trainer.step == rows[-1].step - 1 else 1000

    with pytest.raises(Stopped):
        train_in("resumed", [run], stop_just_before_the_last_point, stop)
    assert_same_run(folder, *train_in("resumed", [run]))


def test_a_stop_inside_a_measurement_keeps_the_cosine():
    run = prepared(*PENGUINS, "gde.cosine=true")
    [whole] = train_in("whole", [run])
    assert pd.read_csv(whole / "gradients.csv")["whole_set_cosine"].notna().iloc[-1]
    stop = StopAfter(10**6)

    def stop_in_the_last_measurement(trainer):
        if trainer.step == run.total_steps - 2:
            stop.looks = 1

    with pytest.raises(Stopped):
        train_in("stopped", [run], stop_in_the_last_measurement, stop)
    assert_same_run(whole, *train_in("stopped", [run]))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_models_own_parameters_are_a_layer_without_a_name(run, precision):
    options = ["model=vit_micro", "model.depth=1", "model.patch_size=7", f"precision={precision}"]
    run("train", *TINY, *options, "gde.by_layer=true", "output_dir=out")
    names = pd.read_csv("out/layers.csv", keep_default_na=False)["layer"]
    assert names[:2].tolist() == ["", "patch_embed.proj"]
    run("report", "out", "output_dir=report")
    assert Path("report/layers.png").exists()


def test_gde_by_layer_is_autograds_also_after_a_resume_and_is_drawn(run):
    spec = prepared(*PENGUINS, "schedule=none", "gde.by_layer=true", "gde.reference_size=all")
    trainer = trainer_of(spec)
    order, batches = trainer.probe._draw_examples(0)

    def head_gradient(indices):
        [(inputs, targets)] = trainer.loader.plain(spec.data.train, [indices])
        loss = cross_entropy(trainer.model(inputs), targets)
        parts = torch.autograd.grad(loss, list(trainer.model.head.parameters()))
        return torch.cat([part.flatten() for part in parts])

    cosines = [cosine_similarity(head_gradient(b), head_gradient(order), 0) for b in batches]
    with pytest.raises(Stopped):
        train_in("out", [spec], stop=StopAfter(30))
    [folder] = train_in("out", [spec])
    layers = pd.read_csv(folder / "layers.csv").set_index(["step", "layer"])
    assert layers["gde"][0, "head"] == pytest.approx((1 - sum(cosines) / 2).item() / 2, abs=1e-5)
    assert layers["share"].groupby("step").sum().tolist() == pytest.approx([1, 1])
    run("report", "out")
    assert "GDE by layer" in Path("out/report.html").read_text()
