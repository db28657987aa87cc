"""The loop, alone and stacked, against plain PyTorch."""

import copy
import os
import pkgutil
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    COMMAND,
    PENGUINS,
    ROOT,
    TINY,
    StopAfter,
    assert_same_run,
    prepared,
    summary,
    train_in,
    trainer_of,
    weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy

from early_late.base.errors import Stopped
from early_late.base.randomness import Stream, derive
from early_late.data.run_data import load_data
from early_late.fast import stacking
from early_late.fast.flat_optimizer import ELEMENTWISE
from early_late.fast.mlp_stack import MLPStack
from early_late.fast.stacking import accelerated, may_stack, stack_size
from early_late.launch.speed import group_runs
from early_late.models.small import MLP
from early_late.tasks.classification import Classification
from early_late.training.trainer import Trainer

ARMS = (["schedule=standard"], ["schedule=none"], ["schedule=early", "schedule.cutoff_epoch=1.5"])


def test_the_default_run(run):
    printed = run("train", "output_dir=out")
    result, epochs = summary("out"), pd.read_csv("out/epochs.csv")
    assert result["test_accuracy"] >= 86
    assert result["best_test_accuracy"] == pytest.approx(epochs["test_accuracy"].max())
    assert (epochs["dropout_rate"] > 0).tolist() == [True] * 2 + [False] * 10
    assert epochs["lr"].iloc[[1, -1]].tolist() == pytest.approx([4e-3, 1e-6], rel=0.01)
    assert len(pd.read_csv("out/gradients.csv")) == 10
    assert "tensorboard --logdir out" in printed
    assert "\x1b" not in printed

    events = EventAccumulator("out").Reload()
    curve = [event.value for event in events.Scalars("accuracy/test")]
    assert curve == pytest.approx(epochs["test_accuracy"].tolist())
    assert events.Scalars("schedule/dropout_rate")[0].value == pytest.approx(0.1)

    # The accuracy again, from the checkpoint and the raw pixels alone.
    data, state = load_data(prepared().config.dataset), weights("out")
    pixels = data.train.inputs.float()
    x = ((data.held_out.inputs - pixels.mean()) / pixels.std()).flatten(1)
    for layer in range(6):
        x = (x @ state[f"hidden.{layer}.weight"].T + state[f"hidden.{layer}.bias"]).relu()
    logits, labels = (
        x @ state["head.weight"].T + state["head.bias"],
        torch.tensor(data.held_out.targets),
    )
    assert 100 * (logits.argmax(1) == labels).float().mean() == pytest.approx(
        result["test_accuracy"], abs=0.03
    )
    assert cross_entropy(logits, labels).item() == pytest.approx(result["test_loss"], rel=1e-4)


def plain_pytorch(run, model, batches, steps):
    settings, config = run.config.optimizer, run.config
    groups = [
        {
            "params": [p for p in model.parameters() if p.ndim > 1],
            "weight_decay": settings.weight_decay,
        },
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    if settings.name == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=settings.momentum)
    else:
        optimizer = pkgutil.resolve_name(settings._target_ or "torch.optim.AdamW")(groups)
    for step in range(steps):
        [(inputs, targets)] = next(batches)
        for layer in model.dropouts:
            layer.p = run.rate_at(step)
        for group in optimizer.param_groups:
            group["lr"] = run.lr_at(step)
        torch.manual_seed(derive(config.seed, Stream.MASKS, step, 0, 0))
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets, label_smoothing=config.label_smoothing).backward()
        if config.clip_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), config.clip_grad_norm)
        optimizer.step()


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["optimizer=sgd", "label_smoothing=0.1"],
        ["optimizer=sgd_momentum", "augment.mixup=0.8", "augment.cutmix=1"],
        ["clip_grad_norm=0.05"],
        *(
            [f"optimizer._target_={name}", "optimizer.lr=0.0003", "optimizer.weight_decay=0.1"]
            for name in ELEMENTWISE
        ),
    ],
)
def test_fifty_steps_match_autograd_and_torch_optim(options):
    runs = [prepared(*TINY, "epochs=7", "model.depth=2", *arm, *options) for arm in ARMS]
    for group in group_runs(runs, workers=1):
        trainers = [trainer_of(run) for run in group]
        plain = [copy.deepcopy(trainer.model) for trainer in trainers]
        batches = trainers[0].loader.training_batches(0)
        with accelerated(trainers) as (stepping, _):
            assert (
                isinstance(stepping, MLPStack) == (len(group) == 3) == ("clip" not in str(options))
            )
            for _ in range(50):
                stepping.train_step(next(batches))
        for ours, theirs in zip(trainers, plain, strict=True):
            plain_pytorch(ours.run, theirs, ours.loader.training_batches(0), 50)
            torch.testing.assert_close(
                ours.model.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-3
            )


def test_a_stack_with_one_of_torchs_optimizers_resumes_alone_to_the_bit():
    options = [*TINY, "optimizer._target_=torch.optim.RMSprop", "optimizer.momentum=0.5"]
    runs = [prepared(*options, "optimizer.lr=0.001", *arm) for arm in ARMS]
    whole = train_in("whole", runs)
    with pytest.raises(Stopped):
        train_in("resumed", runs, stop=StopAfter(30))
    assert_same_run(whole[-1], *train_in("resumed", runs[-1:]))
    assert "a stack" in (whole[-1] / "train.log").read_text()


@pytest.mark.parametrize(("width", "batch"), [(32, 64), (2, 257), (7, 7), (33, 30)])
def test_a_result_does_not_depend_on_the_stack_by_a_bit(tmp_path_factory, width, batch):
    options = [*TINY, f"model.width={width}", f"batch_size={batch}", "model.depth=2"]
    runs = [prepared(*options, *arm) for arm in ARMS]
    together = train_in(tmp_path_factory.mktemp("stack"), runs)
    for run, folder in zip(runs, together, strict=True):
        assert_same_run(folder, *train_in(tmp_path_factory.mktemp("solo"), [run]))


@pytest.mark.parametrize(
    "options", ["", "experiment=overfit", "experiment=penguins", "optimizer=sgd batch_size=2048"]
)
def test_the_shipped_mlps_really_stack(options):
    loader = trainer_of(prepared(*options.split())).loader
    with accelerated([Trainer(loader)]) as (stepping, _):
        assert isinstance(stepping, MLPStack)
    if not options:
        assert stack_size(loader, 10) == 10


def test_the_stack_was_checked_against_todays_code():
    assert stacking.replaced_code_hash() == stacking.CHECKED_AGAINST


def test_an_edit_that_no_trial_could_see_takes_effect():
    for name in ("early_late", "conf"):
        shutil.copytree(ROOT / name, f"copy/{name}", ignore=shutil.ignore_patterns("*.npz"))
    file = Path("copy/early_late/training/trainer.py")
    line = "rate = self.run.rate_at(self.step)"
    file.write_text(file.read_text().replace(line, f"{line} if self.step < 20 else 0.9"))
    environment = os.environ | {"PYTHONPATH": str(Path("copy").absolute())}
    options = [*PENGUINS, "schedule=early"]
    subprocess.run([*COMMAND, "train", *options, "output_dir=edited"], env=environment, check=True)
    [unedited] = train_in("unedited", [prepared(*options)])
    assert "a stack" in (unedited / "train.log").read_text()
    losses = [pd.read_csv(f"{folder}/epochs.csv")["train_loss"] for folder in (unedited, "edited")]
    assert np.isclose(*losses, rtol=1e-5).tolist() == [True, True, False]


def forward_with(activation):
    def forward(self, x):
        x = x.flatten(1)
        for linear, dropout in zip(self.hidden, self.dropouts, strict=True):
            x = dropout(activation(linear(x)))
        return self.head(x)

    return forward


def doubled_loss(task, outputs, targets):
    return 2 * cross_entropy(outputs, targets, reduction="sum"), len(targets)


@pytest.mark.parametrize(
    "edit",
    [
        (MLP, "forward", forward_with(torch.tanh)),
        (MLP, "forward", forward_with(torch.nn.functional.leaky_relu)),
        (Classification, "loss", doubled_loss),
    ],
)
def test_what_you_read_is_what_runs(monkeypatch, edit):
    monkeypatch.setattr("early_late.fast.kernel_choice._outcomes", {})
    monkeypatch.setattr(*edit)
    runs = [prepared(*TINY, *arm) for arm in ARMS]
    assert may_stack(runs[0])
    plain = train_in("plain", [replace(runs[0], parameter_count=10**9)])
    assert_same_run(*plain, train_in("offered a stack", runs)[0])


def test_products_that_lose_precision_under_the_switch_are_not_used(monkeypatch):
    exact = torch.bmm

    def in_bf16_where_allowed(a, b, **options):
        allowed = torch.backends.mkldnn.matmul.fp32_precision == "bf16"
        return exact(a.bfloat16().float() if allowed else a, b, **options)

    monkeypatch.setattr("early_late.fast.kernel_choice._outcomes", {})
    monkeypatch.setattr(stacking, "has_idle_avx512", lambda: True)
    monkeypatch.setattr(torch, "bmm", in_bf16_where_allowed)
    with accelerated([trainer_of(prepared(*TINY))]) as (stack, _):
        assert not stack.use_onednn


def test_a_member_that_diverges_harms_no_other(monkeypatch):
    runs = [prepared(*TINY, *arm) for arm in ARMS]
    healthy, step = train_in("healthy", runs), MLPStack.train_step

    def poisoned(trainer, batches):
        if trainer.step == 3:
            trainer.members[1].model.head.weight.data.fill_(float("inf"))
        step(trainer, batches)

    monkeypatch.setattr(MLPStack, "train_step", poisoned)
    folders = train_in("poisoned", runs)
    assert [summary(folder)["status"] for folder in folders] == ["finished", "diverged", "finished"]
    assert_same_run(folders[0], healthy[0])
    assert_same_run(folders[2], healthy[2])


def test_a_diverged_run_is_final(run):
    command = ["train", *TINY, "optimizer=sgd", "optimizer.lr=1e20", "output_dir=out"]
    assert "diverged" in run(*command, code=1)
    assert summary("out")["test_accuracy"] is None
    assert "done already" in run(*command, code=1)


def test_one_seed_gives_all_schedules_the_same_weights_and_batches():
    common = [*TINY, "model=cnn", "augment.crop=true", "schedule.cutoff_epoch=1"]
    none, late, other_seed = (
        trainer_of(prepared(*common, arm)) for arm in ("schedule=none", "schedule=late", "seed=1")
    )
    for trainer in (none, late, other_seed):
        batches = trainer.loader.training_batches(0)
        for _ in range(8):
            trainer.train_step(next(batches))
    assert torch.equal(none.model.head.weight, late.model.head.weight)
    assert not torch.equal(none.model.head.weight, other_seed.model.head.weight)


def test_accumulation_in_uneven_pieces_equals_one_batch(run):
    for pieces in (1, 3):
        run(
            "train",
            *TINY,
            "schedule=none",
            "optimizer=sgd",
            f"accumulation_steps={pieces}",
            f"output_dir={pieces}",
        )
    torch.testing.assert_close(weights("1"), weights("3"))
    pd.testing.assert_frame_equal(*(pd.read_csv(f"{n}/gradients.csv") for n in (1, 3)), rtol=1e-3)


def test_mixed_precision_stays_close_to_fp32(run):
    for precision in ("bf16", "fp32"):
        run("train", *TINY, "model.depth=1", f"precision={precision}", f"output_dir={precision}")
    assert 0 < abs(summary("bf16")["train_loss"] - summary("fp32")["train_loss"]) < 0.02


@pytest.mark.parametrize(
    "options",
    [
        ["model=mlp"],
        ["model=mlp", "dropout.kind=drop_connect"],
        ["model=mlp", "dropout.kind=input"],
        ["model=vit_micro", "model.depth=2"],
        ["model=vit_micro", "model.depth=2", "dropout.kind=stochastic_depth"],
    ],
)
def test_compile_compiles_once_while_the_rate_changes(monkeypatch, options):
    graphs, real_compile = [], torch.compile

    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda model: real_compile(model, backend=counting))
    trainer = trainer_of(
        prepared(*TINY, *options, "compile=true", "schedule.cutoff_epoch=1.5", "dropout.rate=0.5")
    )
    batches, inputs = trainer.loader.training_batches(0), torch.randn(64, 1, 14, 14)
    random = []
    for _ in range(14):
        trainer.train_step(next(batches))
        random.append(not torch.equal(trainer.forward(inputs), trainer.forward(inputs)))
    assert random == [True] * 11 + [False] * 3
    assert len(graphs) == (2 if "dropout.kind=input" in options else 1)  # that hook is a graph too
