"""GDE and GDV against a naive float64 version that keeps every gradient."""

import copy
import gc
import itertools
import math
import pickle
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import TINY, assert_same_weights, prepared, trainer_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

from early_late import measure_gradients
from early_late.gradients.measure import Meter
from early_late.gradients.statistics import Reference, compare


def flat_gradient(model, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


def naive_stats(gradients, reference):
    def distance(a, b):
        return (1 - cosine_similarity(a, b, dim=0).item()) / 2

    errors = [distance(gradient, reference) for gradient in gradients]
    return {
        "gde": np.mean(errors),
        "gdv": np.mean([distance(a, b) for a, b in itertools.combinations(gradients, 2)]),
        "gradient_norm": np.mean([gradient.norm().item() for gradient in gradients]),
        "gde_standard_error": scipy.stats.sem(errors),
        "gradient_noise": torch.stack(gradients).var(0).sum().sqrt().item(),
        "whole_set_norm": reference.norm().item(),
    }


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
    assert asdict(measured) == pytest.approx(expected, rel=1e-5)


def test_each_layer_against_the_naive_version():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh(), nn.Linear(4, 4))
    frozen, head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 9)
    model = nn.Sequential(nn.Embedding(9, 4), block, frozen, head)
    head.weight, block[0].bias.requires_grad = model[0].weight, False
    holds = {
        "0": [model[0].weight],
        "1.0": [block[0].weight],
        "1.3": [block[3].weight, block[3].bias],
        "3": [head.bias],
    }
    data = [(torch.randint(9, (size,)), torch.randint(9, (size,))) for size in (8, 8, 8, 3)]
    passes = []
    head.register_forward_hook(lambda *_: passes.append(1))
    stats = measure_gradients(model, cross_entropy, data, data, by_layer=True)
    assert len(passes) == 2 * len(data)
    whole = measure_gradients(model, cross_entropy, data, data)
    assert (asdict(stats), whole.layers) == (whole.row(), {})
    assert list(pickle.loads(pickle.dumps(stats)).layers) == list(holds)

    def gradient(loss, name):
        parts = torch.autograd.grad(loss, holds[name], retain_graph=True)
        return torch.cat([part.flatten() for part in parts])

    losses = [cross_entropy(model(x), y) for x, y in data]  # the same masks
    block[1].p = 0
    inputs, targets = map(torch.cat, zip(*data, strict=True))
    references = {name: gradient(cross_entropy(model(inputs), targets), name) for name in holds}
    for name, reference in references.items():
        expected = naive_stats([gradient(loss, name) for loss in losses], reference)
        share = (reference.norm() / torch.cat(list(references.values())).norm()).item() ** 2
        assert asdict(stats.layers[name]) == pytest.approx(expected | {"share": share}, rel=1e-4)


def test_a_layer_without_a_gradient_has_no_direction_and_compiling_renames_none():
    model, data = make_case(batch_norm=False)
    model.unused, model[0] = nn.Parameter(torch.ones(2)), torch.compile(model[0], backend="eager")
    layers = measure_gradients(model, cross_entropy, data, data, by_layer=True).layers
    assert list(layers) == ["", "0", "4"]
    assert math.isnan(layers[""].gde)
    assert layers[""].share == 0


def test_over_all_samples_each_layers_corrected_squared_norm_is_exactly_right():
    model = nn.ModuleDict({name: nn.Linear(9, 1, bias=False) for name in ("calm", "noisy")})
    torch.manual_seed(0)
    examples = [{"calm": 1 + torch.randn(9) / 20, "noisy": 2 + torch.randn(9)} for _ in range(6)]
    # An example is its own gradient.
    meter = Meter(model, lambda x: (sum(model[name](x[name]) for name in x), 1), by_layer=True)
    samples = itertools.combinations(examples, 3)
    measured = [meter.compare(examples, meter.sampled(s, [1] * 3, 6, 3)[0]) for s in samples]
    for name in model:
        truth = torch.stack([example[name] for example in examples]).mean(0).square().sum()
        estimates = [stats.layers[name].whole_set_norm ** 2 for stats in measured]
        assert np.mean(estimates) == pytest.approx(truth.item(), rel=1e-5)
    assert sum(layer.share for layer in measured[0].layers.values()) == pytest.approx(1)


@given(st.integers(2, 9), st.integers(1, 30), st.integers(0, 1000))
def test_the_running_sum_gives_the_mean_over_pairs(count, size, seed):
    reference, *gradients = torch.from_numpy(
        np.random.default_rng(seed).normal(size=(count + 1, size))
    )
    measured = compare(iter(gradients), Reference(reference))
    expected = naive_stats(gradients, reference)
    assert asdict(measured) == pytest.approx(expected, abs=1e-7)


WEIGHTS = torch.tensor([0.1, 1.0, 9.0])


def token_losses(outputs, targets):
    return cross_entropy(outputs, targets, reduction="none")


LOSSES = {
    "function": cross_entropy,
    "module": nn.CrossEntropyLoss(WEIGHTS),
    "partial": partial(cross_entropy, weight=WEIGHTS, label_smoothing=0.1),
    "lambda": lambda o, y: nn.functional.nll_loss(o.log_softmax(1), y, WEIGHTS),
    "compiled": lambda o, y: torch.compile(cross_entropy, backend="aot_eager")(o, y),
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "sum by samples": lambda o, y: cross_entropy(o, y, reduction="sum") / len(y),
    "squares": lambda o, y: (o - y[:, None] / 100).square().mean(),
    "weighted mse": lambda o, y: mse_loss(o[:, 0], o[:, 1], weight=y.abs() + 1.0),
    "selected mse": lambda o, y: mse_loss(o[y >= 0, 0], y[y >= 0].float()),
    "sum and count": lambda o, y: (token_losses(o, y).sum(), (y >= 0).sum()),
}


@pytest.mark.parametrize("size", [1, 7, 40])
@pytest.mark.parametrize("name", LOSSES)
def test_the_result_does_not_depend_on_how_the_data_is_cut(name, size):
    torch.manual_seed(0)
    model, inputs, targets = nn.Linear(5, 3), torch.randn(70, 5), torch.randint(3, (70,))
    targets[41:] = targets[:30:3] = -100  # some batches are all padding

    def gradient(x, y):
        loss = LOSSES[name](model(x), y)
        return flat_gradient(model, loss[0] / loss[1] if name == "sum and count" else loss)

    batches = [(inputs[i : i + 10], targets[i : i + 10]) for i in (0, 10, 20)]
    expected = naive_stats([gradient(*batch) for batch in batches], gradient(inputs, targets))
    if name == "sum":
        expected["whole_set_norm"] /= len(inputs.split(size))
    full_data = zip(inputs.split(size), targets.split(size), strict=True)
    measured = measure_gradients(model, LOSSES[name], batches, full_data)
    assert asdict(measured) == pytest.approx(expected, rel=1e-4)


def masked_mean(outputs, targets):
    return token_losses(outputs, targets).sum() / (targets >= 0).sum()


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda o, y: cross_entropy(o, y) + 0.01 * mse_loss(o, torch.zeros_like(o)),
        lambda o, y: 0.01 * mse_loss(o, torch.zeros_like(o)) + cross_entropy(o, y),
        lambda o, y: cross_entropy(o, y).add_(0.01 * o.square().mean()),
        lambda o, y: masked_mean(o, y) + 0.01 * o.square().mean(),
        lambda o, y: cross_entropy(o, y) if y.min() < 0 else o.square().mean(),
        lambda o, y: token_losses(o, y).sum(),
    ],
)
@pytest.mark.parametrize(
    ("lengths", "size"),
    [([6, 2, 5, 1, 6], 4), ([6, 6, 2, 2], 2), ([6, 6, 6, 6, 6, 1], 2), ([6, 2], 1)],
    ids=["within a batch", "between batches", "in the last example", "batches of one"],
)
def test_padding_under_a_loss_of_ones_own_asks_for_the_count(loss_fn, lengths, size):
    torch.manual_seed(0)
    inputs, targets = torch.randn(len(lengths), 5, 6), torch.randint(3, (len(lengths), 6))
    targets[torch.arange(6) >= torch.tensor(lengths)[:, None]] = -100
    model = nn.Sequential(nn.Conv1d(5, 3, 1), nn.BatchNorm1d(3))
    data = list(zip(inputs.split(size), targets.split(size), strict=True))
    with pytest.raises(ValueError, match=r"loss_fn that returns \(sum, count\)"):
        measure_gradients(model, loss_fn, data, data)


def test_a_mean_over_sequences_of_different_lengths_asks_for_the_count():
    data = [(torch.randn(4, length, 5), torch.randn(4, length, 3)) for length in (2, 9)]
    with pytest.raises(ValueError, match="could not be joined"):
        measure_gradients(nn.Linear(5, 3), lambda o, y: (o - y).square().mean(), data, data)


class Latent(nn.Module):
    def forward(self, x):
        return torch.distributions.Normal(x, 1).rsample() + torch.randn_like(x)


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm1d(16), nn.BatchNorm1d(16, track_running_stats=False), Latent()]
)
def test_a_mean_over_examples_is_accepted_with_batch_norm_noise_and_a_penalty(layer):
    model, data = make_case(batch_norm=False)
    model[1] = layer

    def loss_fn(outputs, targets):
        return (outputs - targets[:, None]).square().mean() + model[0].weight.square().sum() / 100

    measured = measure_gradients(model, loss_fn, data, data)
    model[3].p = 0
    total = sum(loss_fn(model(x), y) * len(y) for x, y in data)
    reference = flat_gradient(model, total / 70)
    model[3].p = 0.3
    gradients = [flat_gradient(model, loss_fn(model(x), y)) for x, y in data]
    assert asdict(measured) == pytest.approx(naive_stats(gradients, reference), rel=1e-4)


def test_a_zero_gradient_counts_for_the_norm_alone():
    reference, *gradients = torch.tensor([[1.0, 0], [3, 0], [0, 0], [0, 6]])
    measured = compare(gradients, Reference(reference))
    assert (measured.gde, measured.gdv, measured.gradient_norm) == pytest.approx((0.25, 0.5, 3))


def test_sparse_tied_and_unused_parameters():
    torch.manual_seed(0)
    shared = nn.Linear(4, 4)
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), shared, shared)
    data = [(torch.randint(9, (6,)), torch.randint(4, (6,))) for _ in range(2)]
    dense = copy.deepcopy(model)
    dense[0].sparse = False
    gradients = [flat_gradient(dense, cross_entropy(dense(x), y)) for x, y in data]
    model.unused = nn.Parameter(torch.ones(2))
    measured = measure_gradients(model, cross_entropy, data, data)
    expected = naive_stats(gradients, sum(gradients) / len(gradients))
    assert asdict(measured) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("real_first", [False, True])
def test_complex_weights_count_with_both_their_parts(real_first):
    class Spectral(nn.Linear):
        def forward(self, x):
            return (x.cfloat() @ self.weight.conj().T + self.bias).abs()

    torch.manual_seed(0)
    first = nn.Linear(5, 5) if real_first else nn.Identity()
    model, data = nn.Sequential(first, Spectral(5, 3, dtype=torch.cfloat)), make_case(False)[1][:4]
    flat = [flat_gradient(model, cross_entropy(model(x), y)) for x, y in data]
    gradients = [torch.cat([gradient.real, gradient.imag]) for gradient in flat]
    measured = measure_gradients(model, cross_entropy, data, data)
    assert asdict(measured) == pytest.approx(naive_stats(gradients, sum(gradients) / 4), rel=1e-5)
    layers = measure_gradients(model, cross_entropy, data, data, by_layer=True).layers
    squared_norms = [layer.whole_set_norm**2 for layer in layers.values()]
    assert sum(squared_norms) == pytest.approx(measured.whole_set_norm**2)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        x = checkpoint(self[0], x.clone().requires_grad_(), use_reentrant=self.reentrant)
        return self[1](x)


def test_inference_mode_and_checkpointing_change_no_result():
    model, data = make_case(batch_norm=True)
    expected = measure_gradients(model, cross_entropy, data, data)
    with torch.inference_mode():
        made_inside = [(x.clone(), y.clone()) for x, y in data]
        assert measure_gradients(model, cross_entropy, made_inside, made_inside) == expected
    checkpointed = Checkpointed(model[:4], model[4])
    assert measure_gradients(checkpointed, cross_entropy, data, data) == expected


def test_what_cannot_be_measured_is_refused(tmp_path):
    from torch.distributed.fsdp import fully_shard

    model, data = make_case(batch_norm=False)

    def refused(model, message, loss_fn=cross_entropy):
        with pytest.raises(ValueError, match=message):
            measure_gradients(model, loss_fn, data, data)

    reentrant = Checkpointed(model[:4], model[4])
    reentrant.reentrant = True
    refused(reentrant, "use_reentrant=False")
    refused(copy.deepcopy(model).requires_grad_(False), "Unfreeze")
    refused(torch.inference_mode()(nn.Linear)(5, 3), "inference_mode")
    refused(model, "one number", token_losses)
    refused(model, "detached", lambda o, y: cross_entropy(o, y).detach())
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        refused(fully_shard(model, mesh=mesh), "FSDP")
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_the_gpu_needs_little_more_memory_than_for_a_backward_pass():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))).cuda()
    data = [(torch.randn(8, 1024).cuda(), torch.randint(9, (8,)).cuda())] * 2
    torch.cuda.reset_peak_memory_stats()
    cross_entropy(model(data[0][0]), data[0][1]).backward()
    training = torch.cuda.max_memory_allocated()
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    measure_gradients(model, cross_entropy, data, data)
    assert torch.cuda.max_memory_allocated() < 1.15 * training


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


def test_weights_that_a_forward_pass_changes_are_put_back():
    torch.manual_seed(0)
    model, data = nn.Embedding(4, 3, max_norm=0.1), [(torch.arange(4), torch.arange(4) % 3)] * 2
    before = model.weight.detach().clone()
    measure_gradients(model, cross_entropy, data, data)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("declared", [False, True])
def test_a_buffer_that_a_forward_pass_fills_is_emptied_again(declared):
    class Centered(nn.Linear):
        ready = False

        def forward(self, x):
            if not self.ready:
                self.register_buffer("center", x.mean(0))
                self.ready = True
            return super().forward(x - self.center)

    model, data = Centered(5, 3), make_case(batch_norm=False)[1]
    if declared:
        model.register_buffer("center", None)
    measure_gradients(model, cross_entropy, data, data)
    assert getattr(model, "center", "absent") == (None if declared else "absent")
    model(data[1][0])
    assert torch.equal(model.center, data[1][0].mean(0))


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

    measure_gradients(model, cross_entropy, counted(), counted(), by_layer=True)
    assert alive[1] <= alive[0]
    assert alive[3] <= alive[2]


def test_a_runs_probe_finds_no_error_when_the_batch_is_the_whole_set():
    trainer = trainer_of(prepared(*TINY, "batch_size=512", "schedule=standard", "dropout.rate=0.5"))
    row = trainer.probe.measure(0)[0]
    assert row["gde_masks_off"] == pytest.approx(0, abs=1e-9)
    assert row["gde"] > 0.01
    assert row["distance"] == 0


@pytest.mark.parametrize("model", ["mlp", "resnet_micro"])
def test_the_probe_changes_no_weight_and_no_buffer(run, model):
    common = [*TINY, f"model={model}", "augment.flip=true", "epochs=1", "eval_every=5"]
    for enabled in (True, False):
        run("train", *common, f"gde.enabled={enabled}", f"output_dir={enabled}")
    assert_same_weights("True", "False")
