"""GDE and GDV against a naive float64 version that keeps every gradient."""

import copy
import gc
import itertools

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_weights, prepared, trainer_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

from early_late import measure_gradients
from early_late.gradients import compare


def flat_gradient(model, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


def naive_stats(gradients, reference):
    def distance(a, b):
        return (1 - cosine_similarity(a, b, dim=0).item()) / 2

    gde = np.mean([distance(gradient, reference) for gradient in gradients])
    gdv = np.mean([distance(a, b) for a, b in itertools.combinations(gradients, 2)])
    return gde, gdv, np.mean([gradient.norm().item() for gradient in gradients])


def make_case(batch_norm):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
    model = nn.Sequential(nn.Linear(5, 16), norm, nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))
    inputs, targets = torch.randn(70, 5), torch.randint(3, (70,))
    return model, list(zip(inputs.split(16), targets.split(16), strict=True))  # the last has 6


@pytest.mark.parametrize("batch_norm", [False, True])
def test_against_the_naive_version(batch_norm):
    model, data = make_case(batch_norm)
    exact = copy.deepcopy(model).double()
    torch.manual_seed(1)
    measured = measure_gradients(model, cross_entropy, data[:4], data)
    torch.manual_seed(1)  # the same masks
    gradients = [flat_gradient(exact, cross_entropy(exact(x.double()), y)) for x, y in data[:4]]
    exact[3].p = 0
    total = sum(cross_entropy(exact(x.double()), y, reduction="sum") for x, y in data)
    expected = naive_stats(gradients, flat_gradient(exact, total / 70))
    assert (measured.gde, measured.gdv, measured.gradient_norm) == pytest.approx(expected, rel=1e-5)


@given(st.integers(2, 9), st.integers(1, 30), st.integers(0, 1000))
def test_the_running_sum_gives_the_mean_over_pairs(count, size, seed):
    reference, *gradients = torch.from_numpy(
        np.random.default_rng(seed).normal(size=(count + 1, size))
    )
    measured = compare(iter(gradients), reference)
    expected = naive_stats(gradients, reference)
    assert (measured.gde, measured.gdv, measured.gradient_norm) == pytest.approx(expected, abs=1e-9)


def test_measuring_changes_nothing():
    model, data = make_case(batch_norm=True)
    before, random_state = copy.deepcopy(model.eval().state_dict()), torch.get_rng_state()
    with torch.no_grad():
        measure_gradients(model, cross_entropy, data, data)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not model[1].training
    assert model[3].p == 0.3
    assert model[0].weight.grad is None


def test_a_spent_iterator_is_refused():
    model, data = make_case(batch_norm=False)
    once = iter(data)
    with pytest.raises(ValueError, match="already used"):
        measure_gradients(model, cross_entropy, once, once)


def test_the_tensors_alive_do_not_grow_with_the_batches():
    model, data = make_case(batch_norm=False)
    alive = []

    def counted():
        for index in range(41):
            if index in (5, 40):
                alive.append(sum(type(item) is torch.Tensor for item in gc.get_objects()))
            yield data[0]

    measure_gradients(model, cross_entropy, counted(), counted())
    assert alive[1] <= alive[0]
    assert alive[3] <= alive[2]


def test_a_runs_probe_finds_no_error_when_the_batch_is_the_whole_set():
    trainer = trainer_of(prepared(*TINY, "batch_size=512", "schedule=standard", "dropout.rate=0.5"))
    row = trainer.probes[0].measure(0, trainer.feed)
    assert row["gde_masks_off"] == pytest.approx(0, abs=1e-9)
    assert row["gde"] > 0.01
    assert row["distance"] == 0


@pytest.mark.parametrize("model", ["mlp", "resnet_micro"])
def test_the_probe_changes_no_weight_and_no_buffer(run, model):
    common = [*TINY, f"model={model}", "augment.flip=true", "epochs=1", "eval_every=5"]
    for enabled in (True, False):
        run("train", *common, f"gde.enabled={enabled}", f"output_dir={enabled}")
    assert_same_weights("True", "False")
