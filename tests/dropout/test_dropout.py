"""Schedules, our layer, and the other kinds of dilution."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from timm.layers import DropPath
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.overrides import TorchFunctionMode

from early_late import DropoutScheduler
from early_late.dropout.layers import Dropout, random_levels
from early_late.dropout.scheduler import SCHEDULES, NamedSchedule
from early_late.dropout.schedules import KINDS, SHAPES


@pytest.mark.parametrize(
    ("name", "shape", "rates"),
    [
        ("none", "linear", [0, 0, 0, 0, 0]),
        ("standard", "linear", [4, 4, 4, 4, 4]),
        ("early", "linear", [4, 2, 0, 0, 0]),
        ("early", "constant", [4, 4, 4, 0, 0]),
        ("early", "cosine", [4, 3, 1, 0, 0]),
        ("late", "linear", [0, 0, 0, 4, 4]),
        ("increasing", "linear", [0, 1, 2, 3, 4]),
        ("decreasing", "linear", [4, 3, 2, 1, 0]),
    ],
)
def test_schedules_match_the_papers_definitions(name, shape, rates):
    schedule = NamedSchedule(name, 0.4, 3, 5, shape)
    assert [10 * schedule(step) for step in range(5)] == pytest.approx(rates)


@given(
    st.sampled_from(SCHEDULES[1:]), st.sampled_from(SHAPES), st.integers(2, 50), st.integers(1, 50)
)
def test_every_schedule_reaches_its_rate_and_stays_within_it(name, shape, cutoff, rest):
    schedule = NamedSchedule(name, 0.3, cutoff, cutoff + rest, shape)
    rates = [schedule(step) for step in range(cutoff + rest + 5)]
    assert min(rates) >= 0
    assert max(rates) == 0.3


@pytest.mark.parametrize("shape", SHAPES)
def test_a_fractional_cutoff_is_the_nearest_step(shape):
    fractional, whole = (
        NamedSchedule("early", 0.1, cutoff, 1000, shape) for cutoff in (1000 / 6, 167)
    )
    assert [fractional(step) for step in range(200)] == [whole(step) for step in range(200)]


class PretendMps(TorchFunctionMode):
    """Runs on the CPU what is meant for MPS, and refuses what MPS refuses."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.random_ and args[1:] == (-(1 << 63), None):
            raise RuntimeError("random_ over the whole int64 range is not supported on MPS")
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs or {})


def test_levels_on_mps_are_uniform_over_int16():
    torch.manual_seed(0)
    with PretendMps():
        levels = random_levels((1000, 1001), torch.device("mps"))
    assert (levels.shape, levels.dtype) == ((1000, 1001), torch.int16)
    assert (levels.min(), levels.max()) == (-32768, 32767)
    assert stats.chisquare(np.histogram(levels, 64, (-32768, 32768))[0]).pvalue > 0.001


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_masks_have_the_right_rate_and_scale(rate):
    torch.manual_seed(0)
    output = Dropout(rate)(torch.ones(1_000_003))
    assert stats.binomtest(int((output == 0).sum()), len(output), rate).pvalue > 0.001
    assert output.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)


def test_masks_are_independent_within_a_word_and_between_calls():
    torch.manual_seed(0)
    layer, ones = Dropout(0.3), torch.ones(50_000, 8)
    columns = torch.cat([layer(ones), layer(ones)], dim=1)
    correlations = np.corrcoef(columns.T) - np.eye(16)
    assert np.abs(correlations).max() < 4.5 / 50_000**0.5


def test_rate_zero_costs_nothing_and_rate_one_gives_zeros():
    values, state = torch.ones(100), torch.get_rng_state()
    assert Dropout(0)(values) is values
    assert Dropout(0.5).eval()(values) is values
    assert torch.equal(state, torch.get_rng_state())
    assert Dropout(1)(values).tolist() == [0] * 100


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.dropout = nn.Linear(4, 4), Dropout()
        self.drop_path, self.head = DropPath(0.1), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(x + self.drop_path(self.dropout(self.hidden(x))))


@pytest.mark.parametrize("kind", KINDS)
def test_averaged_over_masks_a_linear_model_gives_its_evaluation_output(kind):
    torch.manual_seed(0)
    model, inputs = Residual(), torch.randn(1, 4)
    model.drop_path.drop_prob = 0.0
    keys = list(model.state_dict())
    DropoutScheduler(model, "standard", 0.4, kind=kind)
    with torch.no_grad():
        draws = torch.cat([model(inputs) for _ in range(3000)])
        expected = model.eval()(inputs)
    assert (draws.std(0) > 0.01).all()
    assert ((draws.mean(0) - expected).abs() < 4 * draws.std(0) / 3000**0.5).all()
    assert list(model.state_dict()) == keys


def test_drop_connect_drops_single_hidden_weights_and_spares_the_head():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 50, 3), nn.Flatten(), nn.Linear(50, 200), nn.Linear(200, 2))
    scheduler = DropoutScheduler(model, "standard", 0.25, kind="drop_connect")
    model(torch.randn(8, 4, 3, 3)).square().sum().backward()
    dropped = [(model[i].weight.grad == 0).float().mean().item() for i in (0, 2, 3)]
    assert dropped == pytest.approx([0.25, 0.25, 0], abs=0.03)
    assert scheduler.layers == ["0.weight", "2.weight"]
    assert isinstance(model[0].weight, nn.Parameter)


def test_drop_connect_reaches_weights_that_attention_reads_directly():
    torch.manual_seed(0)
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 2, 32, dropout=0), nn.Linear(32, 2))
    DropoutScheduler(model, "standard", 0.5, kind="drop_connect")
    model(torch.randn(5, 3, 32)).square().sum().backward()
    attention = model[0].self_attn
    for weight in (attention.in_proj_weight, attention.out_proj.weight):
        assert (weight.grad == 0).float().mean().item() == pytest.approx(0.5, abs=0.06)


def replica_of(model):
    """What nn.DataParallel makes on each GPU: the same hooks, and weights as plain attributes."""
    replica = model._replicate_for_data_parallel()
    for name, child in model.named_children():
        setattr(replica, name, replica_of(child))
    for name, parameter in model.named_parameters(recurse=False):
        setattr(replica, name, parameter.clone())
    return replica


@pytest.mark.parametrize("case", ["replica", "pruned"])
def test_drop_connect_reaches_weights_that_are_plain_attributes(case):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(50, 50), nn.Linear(50, 2))
    weight = model[0].weight
    if case == "pruned":
        prune.identity(model[0], "weight")
    DropoutScheduler(model, "standard", 0.25, kind="drop_connect")
    called = replica_of(model) if case == "replica" else model
    called(torch.randn(8, 50)).square().sum().backward()
    assert (weight.grad == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert torch.equal(called[0].weight, weight)


def test_drop_connect_refuses_a_weight_that_it_cannot_hide():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 2))
    with pytest.raises(ValueError, match="parametrized"):
        DropoutScheduler(model, "standard", kind="drop_connect")
