"""What the callbacks log and measure, in the real trainers and with real loggers."""

import datetime
import multiprocessing
import os
import random
import sys
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
import transformers
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_dict_batches import collate, cut, sentences, tiny_model
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from early_late import measure_gradients
from early_late.gradients.statistics import GradientStats
from early_late.integrations import lightning as for_lightning
from early_late.integrations import transformers as for_transformers

MEASURES = [field.name for field in fields(GradientStats)] + ["reference_size"]
INPUTS = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))
TARGETS = torch.arange(24) % 3
PAIRS = TensorDataset(INPUTS, TARGETS)
# At step 0 this drops nothing, so a direct call needs no masks to match.
NO_MASKS = {"schedule": "late", "rate": 0.5, "cutoff_step": 1, "gde_every": 100}
EARLY = {"schedule": "early", "rate": 0.5, "cutoff_step": 6}

pytestmark = pytest.mark.filterwarnings("ignore:Training ends")


def scalars(folder, tag):
    [events] = Path(folder).rglob("events.out.*")
    return {e.step: e.value for e in EventAccumulator(str(events)).Reload().Scalars(tag)}


def random_numbers():
    return torch.rand(1).item(), random.random(), np.random.rand()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


class Classifier(lightning.LightningModule):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        lightning.seed_everything(0, verbose=False)
        self.net = nn.Sequential(nn.Linear(5, 8), norm(8), nn.Dropout(0.0), nn.Linear(8, 3))

    def training_step(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Busy(Classifier):
    """Keeps track of training in all the usual ways."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.calls, self.losses, self.history = 0, [], {"targets": []}
        self.generator = torch.Generator().manual_seed(0)

    def training_step(self, batch, batch_idx):
        outputs = self.net(batch[0] + torch.rand(1, generator=self.generator))
        loss = cross_entropy(outputs, batch[1])
        self.accuracy(outputs, batch[1])
        self.calls += 1
        self.losses.append(loss.item())
        self.history["targets"].append(batch[1].tolist())
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True, sync_dist=True)
        self.logger.log_metrics({"direct": loss.item()}, step=self.global_step)
        return {"loss": loss}


# Python's default would pickle the dataset for a worker, which fails on a torch.Generator.
multiprocessing.set_start_method("fork", force=True)


class Noisy(Dataset):
    def __init__(self):
        self.rngs = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)
        self.legacy = np.random.RandomState(0)

    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        own = self.rngs[0].random() + self.rngs[1].random() + torch.rand(1, generator=self.rngs[2])
        return INPUTS[index] + own + self.legacy.rand() + sum(random_numbers()), TARGETS[index]


def fit(module, loader, settings, **options):
    defaults = {"logger": False, "max_steps": 1, "enable_checkpointing": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[for_lightning.DropoutCallback(**settings)],
        **defaults | options,
    )
    trainer.fit(module, loader)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def directly(mini_batches, full_data):
    stats = measure_gradients(Classifier().net, cross_entropy, mini_batches, full_data)
    expected = asdict(stats) | {"reference_size": sum(len(batch[1]) for batch in full_data)}
    return pytest.approx(expected, rel=1e-4, abs=1e-6, nan_ok=True)


def test_lightning_logs_to_every_logger_at_its_steps():
    loggers = [CSVLogger("csv"), TensorBoardLogger("board")]
    options = {"max_steps": 8, "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    fit(Busy(), DataLoader(PAIRS, 4), EARLY | {"gde_every": 3}, logger=loggers, **options)
    table = pd.read_csv("csv/lightning_logs/version_0/metrics.csv", index_col="step")
    rates = table["dropout_rate"].dropna()
    assert list(rates.index) == list(table["loss_step"].dropna().index)
    assert rates.to_dict() == pytest.approx({1: 0.4, 3: 0.2, 5: 0, 7: 0})
    assert scalars("board", "dropout_rate") == pytest.approx(rates.to_dict())
    for name in MEASURES:
        assert list(table[name].dropna().index) == [0, 3, 6]
        assert scalars("board", name) == pytest.approx(table[name].dropna().to_dict())


def test_lightning_measures_as_a_direct_call_does_and_needs_no_logger():
    loader = DataLoader(PAIRS, 5, sampler=range(3, 21))  # the rest is held out
    assert fit(Classifier(), loader, NO_MASKS) == directly(loader, loader)


def test_accumulated_batches_are_one_mini_batch():
    measured = fit(Classifier(), DataLoader(PAIRS, 8), NO_MASKS, accumulate_grad_batches=3)
    assert measured == directly([PAIRS[:]], [PAIRS[:]])


def test_the_caps_hold_and_manual_optimization_measures_the_given_loss():
    sizes = []

    def loss(module, batch):
        sizes.append(len(batch[0]))
        return Classifier.training_step(module, batch)

    class Manual(Classifier):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            self.optimizers().step()

    loader, settings = DataLoader(PAIRS, 4), NO_MASKS | {"gde_loss": loss}
    fit(Manual(), loader, settings | {"gde_batches": 3, "gde_reference_size": 7})
    assert sizes == [4] * (2 + 3)
    assert fit(Manual(), loader, settings) == directly(loader, loader)
    with pytest.raises(ValueError, match="Pass gde_loss"):
        fit(Manual(), loader, NO_MASKS)


def test_a_batch_that_training_step_skips_is_left_out():
    class Skips(Classifier):
        def training_step(self, batch):
            return super().training_step(batch) if len(batch[0]) == 10 else None

    kept = DataLoader(PAIRS, 10, drop_last=True)
    expected = measure_gradients(Classifier().net, cross_entropy, kept, kept)
    measured = fit(Skips(), DataLoader(PAIRS, 10), NO_MASKS)
    assert measured["gde"] == pytest.approx(expected.gde, rel=1e-4)


def busy_run(name, settings, workers=0, **options):
    """All that a user could see of training, but for the measures."""
    module, generator = Busy(), torch.Generator().manual_seed(0)
    parallel = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = DataLoader(Noisy(), 4, shuffle=True, generator=generator, **parallel)
    logger = CSVLogger(name, version=0)
    fit(module, loader, settings, logger=logger, max_steps=8, log_every_n_steps=1, **options)
    seen = [module.calls, module.losses, module.history, random_numbers()]
    if module.global_rank == 0:
        table = pd.read_csv(f"{logger.log_dir}/metrics.csv")
        seen.append(table.drop(columns=MEASURES, errors="ignore").to_csv())
    return seen, {key: value.tolist() for key, value in module.state_dict().items()}


@pytest.mark.parametrize("workers", [0, 1])
def test_measuring_does_not_change_lightnings_training(workers):
    measuring = EARLY | {"gde_every": 4, "gde_batches": 2}
    assert busy_run("on", measuring, workers) == busy_run("off", EARLY, workers)


class MeanTeacher(Classifier):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(8, 3).requires_grad_(False)

    def training_step(self, batch):
        self.teacher.weight.data.lerp_(self.net[3].weight.data, 0.1)
        return super().training_step(batch)


def test_a_training_step_that_averages_a_teacher_needs_gde_loss():
    loader, module = DataLoader(PAIRS, 4), MeanTeacher()
    with pytest.raises(ValueError, match=r"changes teacher.weight.\nPass gde_loss"):
        fit(module, loader, NO_MASKS)
    torch.testing.assert_close(module.state_dict(), MeanTeacher().state_dict(), rtol=0, atol=0)
    fit(module, loader, NO_MASKS | {"gde_loss": Classifier.training_step})
    fit(unmeasured := MeanTeacher(), loader, NO_MASKS | {"gde_every": None})
    torch.testing.assert_close(module.state_dict(), unmeasured.state_dict(), rtol=0, atol=0)


def test_a_generator_out_of_reach_needs_gde_loss():
    rng = random.Random(0)

    class Jitters(Classifier):
        def training_step(self, batch):
            return super().training_step((batch[0] + rng.random(), batch[1]))

    with pytest.raises(ValueError, match="Pass gde_loss"):
        fit(Jitters(), DataLoader(PAIRS, 4), NO_MASKS)


def test_a_datamodules_hook_prepares_the_measured_batches():
    class Doubles(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(PAIRS, 8)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return 2 * batch[0], batch[1]

    doubled = DataLoader(TensorDataset(2 * INPUTS, TARGETS), 8)
    assert fit(Classifier(), Doubles(), NO_MASKS) == directly(doubled, doubled)


def test_lightning_asks_for_the_count_of_a_masked_mean_and_takes_it():
    def sum_and_count(module, batch):
        return cross_entropy(module.net(batch[0]), batch[1], reduction="sum"), (batch[1] >= 0).sum()

    class Masked(Classifier):
        def training_step(self, batch):
            return torch.div(*sum_and_count(self, batch))

    loader = DataLoader(TensorDataset(INPUTS, TARGETS.where(torch.arange(24) < 19, -100)), 8)
    with pytest.raises(ValueError, match=r"gde_loss that returns \(sum, count\)"):
        fit(Masked(), loader, NO_MASKS)
    assert fit(Masked(), loader, NO_MASKS | {"gde_loss": sum_and_count}) == directly(loader, loader)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(Stream(), 4), "iterable dataset"),
        ([DataLoader(PAIRS, 4)] * 2, "one DataLoader, not a list"),
        (DataLoader(PAIRS, None), "needs a batch_size"),
    ],
)
def test_data_that_cannot_be_measured_is_refused(loader, message):
    with pytest.raises(ValueError, match=message):
        fit(Classifier(), loader, NO_MASKS)


@pytest.mark.parametrize("key", ["gde_every", "gde_batches", "gde_reference_size"])
@pytest.mark.parametrize("value", [0, 0.5])
def test_counts_are_checked(key, value):
    with pytest.raises(ValueError, match=f"{key} is {value}"):
        for_transformers.DropoutCallback(**NO_MASKS | {key: value})


def train(model, settings, collator, kind=transformers.Trainer, data=None, **options):
    defaults = {"max_steps": 1, "per_device_train_batch_size": 3, "report_to": []}
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, save_strategy="no", disable_tqdm=True, **defaults | options
    )
    callbacks = [for_transformers.DropoutCallback(**settings)]
    trainer = kind(model, arguments, collator, data or sentences(), callbacks=callbacks)
    trainer.train()
    return trainer


def column(trainer, name):
    return {row["step"]: row[name] for row in trainer.state.log_history if name in row}


def test_transformers_logs_to_the_history_and_the_reporters():
    options = {"max_steps": 8, "logging_steps": 2, "report_to": ["tensorboard"]}
    settings = EARLY | {"gde_every": 3, "gde_batches": 2}
    trainer = train(tiny_model("bert"), settings, partial(collate, "bert"), **options)
    assert column(trainer, "dropout_rate") == pytest.approx({2: 0.4, 4: 0.2, 6: 0, 8: 0})
    for name in MEASURES:
        assert list(column(trainer, name)) == [0, 3, 6]
    for name in ["dropout_rate", *MEASURES]:
        assert scalars("out", f"train/{name}") == pytest.approx(column(trainer, name))


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return range(len(self.train_dataset))


class Tripled(InOrder):
    def compute_loss(self, *args, **kwargs):
        return 3 * super().compute_loss(*args, **kwargs)


def tokens_times(loss, labels):
    tokens = (labels[:, 1:] != -100).sum()
    return loss * tokens, tokens


def smoothed(outputs, labels):
    return cross_entropy(outputs.logits, labels, label_smoothing=0.2)


@pytest.mark.parametrize(
    ("name", "kind", "options", "loss_fn"),
    [
        ("gpt2", InOrder, {}, None),
        ("gpt2", Tripled, {}, lambda outputs, y: tokens_times(3 * outputs.loss, y)),
        ("bert", InOrder, {"label_smoothing_factor": 0.2}, smoothed),
    ],
)
def test_transformers_measures_the_trainers_own_loss(name, kind, options, loss_fn):
    expected = measure_gradients(tiny_model(name), loss_fn, cut(name, 3), cut(name, 9))
    trainer = train(tiny_model(name), NO_MASKS, partial(collate, name), kind, **options)
    measured = trainer.state.log_history[0]
    assert measured["gde"] == pytest.approx(expected.gde, rel=1e-4)
    assert measured["gdv"] == pytest.approx(expected.gdv, rel=1e-4)
    if name == "bert":  # some Trainers divide a causal loss by the tokens before the shift
        assert measured["gradient_norm"] == pytest.approx(expected.gradient_norm, rel=1e-4)


def test_transformers_weighs_a_classifiers_own_loss_by_examples():
    rows, collator = [row[:2] for row in sentences() if len(row) > 1], partial(collate, "bert")
    batches = [collator(rows[i : i + 3]) for i in (0, 3, 6)]
    expected = measure_gradients(tiny_model("bert"), None, batches, [collator(rows)])
    measured = train(tiny_model("bert"), NO_MASKS, collator, Tripled, rows).state.log_history[0]
    assert measured["gde"] == pytest.approx(expected.gde, rel=1e-4)
    assert measured["gradient_norm"] == pytest.approx(3 * expected.gradient_norm, rel=1e-4)


def test_transformers_asks_for_the_count_of_a_mixed_loss_and_takes_it():
    class Penalized(InOrder):
        def compute_loss(self, model, *args, **kwargs):
            return super().compute_loss(model, *args, **kwargs) + model.lm_head.weight.norm()

    def gde_loss(model, batch):
        return tokens_times(model(**batch).loss, batch["labels"])

    collator = partial(collate, "gpt2")
    with pytest.raises(ValueError, match=r"gde_loss that returns \(sum, count\)"):
        train(tiny_model("gpt2"), NO_MASKS, collator, Penalized)
    trainer = train(tiny_model("gpt2"), NO_MASKS | {"gde_loss": gde_loss}, collator, Penalized)
    expected = measure_gradients(tiny_model("gpt2"), None, cut("gpt2", 3), cut("gpt2", 9))
    assert column(trainer, "gde") == pytest.approx({0: expected.gde}, rel=1e-4)


class SeededCollator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, rows):
        orders = [torch.randperm(len(row), generator=self.generator) for row in rows]
        return collate("gpt2", [row[order] for row, order in zip(rows, orders, strict=True)])


class Logs(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.log({"own": loss.item()})
        return loss


def transformers_run(settings, workers=0, **options):
    options |= {"dataloader_num_workers": workers, "dataloader_persistent_workers": workers > 0}
    options |= {"max_steps": 5, "logging_steps": 2, "gradient_accumulation_steps": 2}
    model = tiny_model("gpt2")
    trainer = train(model, settings, SeededCollator(), Logs, sentences() * 2, **options)
    logged = [column(trainer, name) for name in ("loss", "grad_norm", "own", "dropout_rate")]
    return logged, random_numbers(), [weight.tolist() for weight in model.parameters()]


@pytest.mark.parametrize("workers", [0, 1])
def test_measuring_does_not_change_transformers_training(workers):
    measuring = EARLY | {"gde_every": 4, "gde_batches": 2}
    assert transformers_run(measuring, workers) == transformers_run(EARLY, workers)


def test_transformers_refuses_a_stream():
    with pytest.raises(ValueError, match="iterable dataset"):
        train(tiny_model("bert"), NO_MASKS, partial(collate, "bert"), data=Stream())


def on_one_rank(rank, store):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({key: str(value) for key, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    os.environ["OMP_NUM_THREADS"] = "1"
    lightning.pytorch.utilities.rank_zero_only.rank = rank
    patience = datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    measuring = EARLY | {"gde_every": 2, "gde_batches": 2, "gde_reference_size": 9}

    ddp = {"strategy": "ddp", "devices": 2}
    assert busy_run("on", measuring, **ddp) == busy_run("off", EARLY, **ddp)
    # One batch on each rank: together they are the whole set.
    measured = fit(Classifier(), DataLoader(PAIRS, 12), NO_MASKS, **ddp)
    assert measured == directly([PAIRS[:]], [PAIRS[:]])

    ddp = {"ddp_backend": "gloo"}
    assert transformers_run(measuring, **ddp) == transformers_run(EARLY, **ddp)
    assert transformers.TrainingArguments("out", use_cpu=True, **ddp).world_size == 2


# Forking saves each rank from importing both trainers again.
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="cannot fork")
def test_two_ranks_measure_together_and_train_as_before(tmp_path):
    store = f"file://{tmp_path}/store"
    torch.multiprocessing.start_processes(on_one_rank, (store,), nprocs=2, start_method="fork")
    assert "gde" in pd.read_csv("on/lightning_logs/version_0/metrics.csv")
