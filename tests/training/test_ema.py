"""The moving average of the weights."""

import copy
import re

import pytest
import torch
from helpers import TINY, StopAfter, assert_same_run, prepared, summary, train_in, trainer_of

from early_late import load_run
from early_late.base.errors import Stopped
from early_late.data.run_data import data_of

RECIPE = [*TINY, "epochs=2", "gde.enabled=false", "dataset.evaluate_on=validation"]
EMA = [*RECIPE, "ema_decay=0.8"]


def checkpoint(folder):
    return torch.load(f"{folder}/checkpoint.pt")


def test_it_follows_the_recurrence_and_includes_batch_norms_statistics():
    trainer = trainer_of(prepared(*EMA, "model=resnet_micro", "model.widths=[8,8,8,8]", "epochs=1"))
    expected = copy.deepcopy(trainer.model.state_dict())
    for batch in trainer.loader.training_batches(0):
        trainer.train_step(batch)
        for name, now in trainer.model.state_dict().items():
            expected[name] = 0.8 * expected[name] + 0.2 * now if now.is_floating_point() else now
    with trainer.evaluated_weights():
        torch.testing.assert_close(dict(trainer.model.state_dict()), dict(expected))


def test_it_changes_what_is_measured_and_not_what_is_trained(run):
    assert "3% of it is still the starting weights" in run("train", *EMA, "output_dir=ema")
    run("train", *RECIPE, "clip_grad_norm=1e9", "output_dir=plain")  # which is not stacked either
    torch.testing.assert_close(checkpoint("ema")["model"], checkpoint("plain")["model"])
    plain, averaged = (summary(folder)["test_loss"] for folder in ("plain", "ema"))
    assert abs(plain - averaged) > 0.01

    held_out = data_of(prepared(*EMA).config).held_out
    logits = load_run("ema").predict(held_out.inputs)
    loss = torch.nn.functional.cross_entropy(logits, torch.as_tensor(held_out.targets))
    assert loss.item() == pytest.approx(averaged, rel=1e-4)
    assert f"{averaged:.4f}" in run("evaluate", "ema")
    printed = run("evaluate", "ema/checkpoint.pt", "--config-dir", "ema")
    assert re.search(rf"Loss +{plain:.4f} +{averaged:.4f}", printed)


def test_stops_leave_it_exact():
    run = prepared(*EMA, "schedule=late", "schedule.cutoff_epoch=1")
    [alone] = train_in("alone", [run])
    for looks in (5, 5):  # in training, then in an evaluation
        with pytest.raises(Stopped):
            train_in("stopped", [run], stop=StopAfter(looks))
    [stopped] = train_in("stopped", [run])
    assert_same_run(stopped, alone)
    averages = (checkpoint(each)["model_ema"] for each in (stopped, alone))
    torch.testing.assert_close(*averages, rtol=0, atol=0)
