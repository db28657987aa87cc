"""The quicker kernels compute what torch's do, or else they step aside."""

import pandas as pd
import pytest
import torch
from helpers import (
    TINY,
    StopAfter,
    assert_same_run,
    prepared,
    summary,
    train_in,
    trainer_of,
    weights,
    write_module,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from early_late.base.errors import Stopped
from early_late.fast import kernel_choice as tuning
from early_late.fast import kernels


@pytest.fixture(autouse=True)
def no_earlier_trials(monkeypatch):
    monkeypatch.setattr(tuning, "_outcomes", {})


@given(
    st.integers(1, 6),
    st.integers(1, 6),
    st.sampled_from(["none", "causal", "bool", "float"]),
    st.sampled_from([None, 0.3]),
    st.integers(0, 1000),
)
def test_attention_and_its_gradients_are_torchs(queries, keys, mask, scale, seed):
    torch.manual_seed(seed)
    inputs = [torch.randn(2, 3, length, 4, requires_grad=True) for length in (queries, keys, keys)]
    visible = torch.rand(2, 1, queries, keys) < 0.5  # some rows see nothing
    bias = torch.randn(visible.shape).masked_fill(~visible, -torch.inf)
    options = {"attn_mask": {"bool": visible, "float": bias}.get(mask), "scale": scale}
    results = []
    for attention in (kernels.attention, functional.scaled_dot_product_attention):
        outputs = attention(*inputs, is_causal=mask == "causal", **options)
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_attention_drops_its_weights():
    torch.manual_seed(0)
    nothing, one_value_a_key = torch.zeros(50, 20, 4), torch.eye(20).expand(50, -1, -1)
    weights = kernels.attention(nothing, nothing, one_value_a_key, dropout_p=0.25)
    assert weights.unique().tolist() == pytest.approx([0, 1 / 20 / 0.75])
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", ["usual", "channels last", "sliced"])
def test_stock_dropout_gets_our_masks_and_only_meanwhile(layout, inplace):
    leaf = torch.ones(64, 8, 6, 12, requires_grad=True)
    inputs = {
        "usual": leaf * 1,
        "channels last": leaf.to(memory_format=torch.channels_last),
        "sliced": (leaf * 1)[..., ::2],
    }[layout]
    torch.manual_seed(0)
    with kernels.our_dropout_and_attention():
        outputs = nn.Dropout(0.25, inplace)(inputs)
        assert nn.Dropout(0.25).eval()(inputs) is inputs
    assert functional.dropout is kernels.torch_dropout
    assert (outputs is inputs) == inplace
    assert outputs.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (outputs == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    [gradient] = torch.autograd.grad(outputs.sum(), leaf)
    assert gradient.sum() == pytest.approx(outputs.sum().item())


NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(nn.Conv2d(c, 4, 3) for c in (1, 4, 4)), {layer}, nn.Dropout())
        self.head = nn.Linear(256, 10)

    def forward(self, x):
        x = self.body(x)
        return self.head({flat})
"""


def tuning_of(run):
    return tuning.outcome_of(tuning._choose_tuning, trainer_of(run).loader)


def tuning_for(layer="nn.ReLU()", flat="x.flatten(1)"):
    module = write_module(NET.format(layer=layer, flat=flat))
    run = prepared(*TINY, f"model._target_={module}.Net")
    train_in(module, [run])
    assert summary(run.folder.path)["status"] == "finished"
    return tuning_of(run)


def test_a_model_that_cannot_take_a_kernel_keeps_the_others():
    assert "channels last" in tuning_for().kernels
    for flat in ("x.view(len(x), -1)", "x.as_strided((len(x), 256), (256, 1))"):
        chosen = tuning_for(flat=flat).kernels
        assert "channels last" not in chosen
        assert "our dropout and attention" in chosen


def test_predictions_that_depend_on_their_batch_are_made_in_training_sized_batches():
    assert tuning_for().evaluation_size > 64
    assert tuning_for("nn.BatchNorm2d(4, track_running_stats=False)").evaluation_size == 64


def test_products_that_are_rounded_to_bf16_are_turned_down(monkeypatch):
    monkeypatch.setattr(kernels, "has_idle_avx512", lambda: True)
    monkeypatch.setattr(kernels, "onednn_products", lambda: torch.autocast("cpu", torch.bfloat16))
    run = prepared("model=cnn", "dataset.train_size=512")
    assert tuning_of(run).kernels == ("our dropout and attention",)


def test_bf16_gets_our_attention_unless_it_differs_from_torchs(monkeypatch):
    run = prepared(*TINY, "model=vit_micro", "precision=bf16")
    assert tuning_of(run).kernels == ("our dropout and attention",)
    tuning._outcomes.clear()
    monkeypatch.setattr(kernels, "_softmax", lambda scores: scores.softmax(-1) * 0.9)
    assert tuning_of(run).kernels == ()


@pytest.mark.parametrize("model", ["vit_micro", "resnet_micro"])
def test_a_tuned_run_ends_as_a_plain_one_and_resumes_exactly(model, monkeypatch):
    options = [*TINY, f"model={model}", "epochs=1", "optimizer=sgd", "optimizer.lr=0.001"]
    dropping, run = prepared(*options, "schedule=standard"), prepared(*options, "schedule=none")
    [whole] = train_in("whole", [dropping])
    with pytest.raises(Stopped):
        train_in("resumed", [dropping], stop=StopAfter(40))
    tuning._outcomes.clear()
    assert_same_run(whole, *train_in("resumed", [dropping]))

    [tuned] = train_in("tuned", [run])
    assert "our dropout and attention" in (tuned / "train.log").read_text()
    monkeypatch.setattr(tuning, "outcome_of", lambda *_: tuning.Tuning((), 1, 64))
    [plain] = train_in("plain", [run])
    torch.testing.assert_close(weights(tuned), weights(plain), atol=1e-3, rtol=1e-3)
    tables = [pd.read_csv(folder / "epochs.csv").filter(like="loss") for folder in (tuned, plain)]
    pd.testing.assert_frame_equal(*tables, rtol=1e-3)


def test_a_small_model_takes_one_thread_unless_the_user_says_otherwise(run):
    for threads, expected in (("null", 1), ("2", 2)):
        run("train", *TINY, "model=cnn", f"threads={threads}", f"output_dir=t{threads}")
        assert summary(f"t{threads}")["threads"] == expected
