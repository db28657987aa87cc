"""The callbacks, in the real trainers. The models note the rate that each forward pass met."""

import lightning
import pytest
import torch
import transformers
from torch import nn

from early_late.integrations import lightning as for_lightning
from early_late.integrations import transformers as for_transformers

SCHEDULE = {"schedule": "early", "rate": 0.5, "cutoff_epoch": 2}
# Five batches an epoch, accumulated in twos: three steps an epoch, and a cutoff at step 6.
EXPECTED = [0.5, 0.5, 0.4, 0.4, 0.3, 0.2, 0.2, 0.1, 0.1, 0, 0, 0, 0, 0, 0]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.linear, self.seen = nn.Dropout(0.9), nn.Linear(3, 1), []

    def forward(self, x):
        self.seen.append(self.dropout.p)
        return {"loss": self.linear(self.dropout(x)).square().mean()}


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class TwoOptimizers(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.net(batch)["loss"])
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], 0.1) for parameter in self.parameters()]


@pytest.mark.parametrize(
    ("module", "accumulate", "cutoff", "expected"),
    [
        (Automatic, 2, {"cutoff_epoch": 2}, EXPECTED),
        (TwoOptimizers, 1, {"cutoff_step": 11}, [0.5 - step / 20 for step in range(11)] + [0] * 4),
    ],
)
def test_lightning_across_a_resume(module, accumulate, cutoff, expected):
    seen = []
    for checkpoint in (None, "first.ckpt"):
        model = module()
        trainer = lightning.Trainer(
            max_epochs=3,
            limit_train_batches=5,
            accumulate_grad_batches=accumulate,
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            callbacks=[
                for_lightning.DropoutCallback("early", 0.5, **cutoff),
                lightning.pytorch.callbacks.LambdaCallback(
                    on_train_epoch_end=lambda t, _: setattr(t, "should_stop", t.current_epoch == 0)
                ),
            ],
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(5, 3)), ckpt_path=checkpoint)
        trainer.save_checkpoint("first.ckpt")
        seen.append(model.net.seen)
    assert seen == [pytest.approx(expected[:5]), pytest.approx(expected[5:])]


def test_transformers_across_a_resume():
    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=3,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        save_steps=4,
        report_to=[],
        use_cpu=True,
    )
    for checkpoint, expected in ((None, EXPECTED), ("out/checkpoint-4", EXPECTED[7:])):
        model, callback = Net(), for_transformers.DropoutCallback(**SCHEDULE)
        data = [{"x": torch.ones(3)}] * 5
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train(
            checkpoint
        )
        assert model.seen == pytest.approx(expected)


def fit(module, callback, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], **quiet, **options)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(5, 3)))


def test_max_steps_of_several_optimizers_is_not_taken_for_the_number_of_batches():
    with pytest.raises(ValueError, match="total_steps"):
        fit(TwoOptimizers(), for_lightning.DropoutCallback("increasing"), max_steps=8)


@pytest.mark.filterwarnings("ignore:Training ends")
@pytest.mark.parametrize(
    "trial", [{"fast_dev_run": True}, {"max_steps": 2}, {"limit_train_batches": 1, "max_epochs": 1}]
)
@pytest.mark.parametrize(
    ("schedule", "cutoff", "first_rate"),
    [
        ("early", {"cutoff_epoch": 1}, 0.5),
        ("early", {"cutoff_step": 1000 / 6}, 0.5),
        ("late", {"cutoff_epoch": 10}, 0),
        ("decreasing", {}, 0.5),
    ],
)
def test_lightnings_trial_runs_work(trial, schedule, cutoff, first_rate):
    module = Automatic()
    fit(module, for_lightning.DropoutCallback(schedule, 0.5, **cutoff), **trial)
    assert module.net.seen[0] == first_rate


def test_lightnings_learning_rate_finder_leaves_the_schedule_whole():
    module = Automatic()
    module.lr = 0.1
    finder = lightning.pytorch.callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
    callback = for_lightning.DropoutCallback("early", 0.5, cutoff_step=6)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, callbacks=[finder, callback]
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(5, 3)))
    assert module.net.seen[-10:] == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1, 0, 0, 0, 0, 0])


def test_lightning_does_not_train_a_model_in_eval_mode_unnoticed():
    module = Automatic()
    module.net.eval()  # as from_pretrained leaves it
    with pytest.raises(ValueError, match="eval mode"):
        fit(module, for_lightning.DropoutCallback(**SCHEDULE), max_epochs=3)


def test_a_transformers_run_that_ends_before_the_cutoff_works_and_says_so():
    model, callback = Net(), for_transformers.DropoutCallback("early", 0.5, cutoff_step=101)
    arguments = transformers.TrainingArguments("out", max_steps=2, report_to=[], use_cpu=True)
    data = [{"x": torch.ones(3)}] * 5
    with pytest.warns(UserWarning, match="never passes the early schedule's cutoff"):
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    assert model.seen == pytest.approx([0.5, 0.495])


def test_dropout_that_training_step_calls_itself_is_refused():
    class Drops(Automatic):
        def training_step(self, batch):
            return self.net(nn.functional.dropout(batch, 0.5))["loss"]

    with pytest.raises(ValueError, match="Drops still calls dropout"):
        fit(Drops(), for_lightning.DropoutCallback("none"), max_steps=3)


class IgnoresEvalMode(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.dropout, self.seen = 0.9, set()

    def forward(self, x, labels=None):
        self.seen.add((self.training, self.dropout))
        return {"loss": super().forward(nn.functional.dropout(x, self.dropout)).square().mean()}


def test_rates_are_zero_in_both_trainers_evaluations():
    class Validates(Automatic):
        def validation_step(self, batch):
            self.net(batch)

    module, loader = Validates(), torch.utils.data.DataLoader(torch.ones(5, 3))
    module.net = IgnoresEvalMode()
    options = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    callback = for_lightning.DropoutCallback("standard", 0.5)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[callback], **options)
    trainer.fit(module, loader, loader)
    assert module.net.seen == {(True, 0.5), (False, 0)}

    model, data = IgnoresEvalMode(), [{"x": torch.ones(3), "labels": 0}] * 5
    options = {"eval_strategy": "epoch", "report_to": [], "use_cpu": True}
    arguments = transformers.TrainingArguments("out", num_train_epochs=2, **options)
    callback = for_transformers.DropoutCallback("standard", 0.5)
    transformers.Trainer(model, arguments, None, data, data, callbacks=[callback]).train()
    assert model.seen == {(True, 0.5), (False, 0)}


def test_both_callbacks_take_a_function_of_the_step():
    module = Automatic()
    fit(module, for_lightning.DropoutCallback(lambda step: step / 10), max_steps=3)
    model, callback = Net(), for_transformers.DropoutCallback(lambda step: step / 10)
    arguments = transformers.TrainingArguments("out", max_steps=3, report_to=[], use_cpu=True)
    data = [{"x": torch.ones(3)}] * 5
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    assert module.net.seen == model.seen == [0, 0.1, 0.2]
