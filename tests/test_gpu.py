"""What only a real GPU can show. scripts/check_gpu.sh runs these."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import (
    TINY,
    StopAfter,
    assert_same_run,
    first_batch,
    prepared,
    summary,
    train_in,
    trainer_of,
    write_images,
)

from early_late import measure_gradients
from early_late.base.errors import Stopped
from early_late.fast.mlp_stack import MLPStack
from early_late.fast.stacking import accelerated
from early_late.training.devices import Ranks, process_settings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAST_GPU = Ranks(torch.device("cuda", max(0, torch.cuda.device_count() - 1)))


@pytest.mark.parametrize("options", ["model=mlp", "model=cnn", "model=vit_micro compile=true"])
def test_it_learns_and_measures_the_same_on_the_cpu(run, options):
    run("train", *options.split(), "epochs=2", "gde.points=2", "output_dir=out")
    assert summary("out")["device"] == torch.cuda.get_device_name()
    assert summary("out")["test_accuracy"] > 70
    run("evaluate", "out")
    run("evaluate", "out", "device=cpu")


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_without_masks_fp32_gives_the_cpus_numbers(run, model):
    options = [*TINY, f"model={model}", "schedule=none", "precision=fp32", "optimizer=sgd"]
    for device in ("cpu", "cuda"):
        run("train", *options, "epochs=1", f"device={device}", f"output_dir={device}")
    for name in ("epochs.csv", "gradients.csv"):
        tables = [pd.read_csv(f"{device}/{name}") for device in ("cpu", "cuda")]
        pd.testing.assert_frame_equal(*tables, rtol=0.02)


@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet_micro"])
def test_masks_come_from_the_seed_so_a_resume_is_exact(model):
    run = prepared(*TINY, f"model={model}", "schedule=standard", "device=cuda")
    [whole] = train_in("whole", [run], ranks=LAST_GPU)
    with pytest.raises(Stopped):
        train_in("resumed", [run], stop=StopAfter(30), ranks=LAST_GPU)
    assert_same_run(whole, *train_in("resumed", [run], ranks=LAST_GPU))


@pytest.mark.parametrize(
    "options",
    ["model=mlp", "model=cnn ema_decay=0.9 augment.crop=true augment.flip=true augment.erase=0.5"],
)
def test_a_step_never_waits_for_the_device(options):
    torch.cuda.set_device(LAST_GPU.device)  # the check acts on the current one
    trainer = trainer_of(prepared(*options.split(), "device=cuda"), ranks=LAST_GPU)
    batches = trainer.loader.training_batches(0)
    with accelerated([trainer]) as (stepping, _):
        assert isinstance(stepping, MLPStack) == (options == "model=mlp")
        stepping.train_step(next(batches))
        torch.cuda.set_sync_debug_mode("error")
        try:
            stepping.train_step(next(batches))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert trainer.step == 2


def test_the_probe_needs_little_more_memory_than_a_step():
    write_images("images", 80)
    options = ["dataset=folder", "dataset.root=images", "dataset.cache=cache", "device=cuda"]
    options += ["model=vit_tiny", "dataset.image_size=224", "batch_size=128", "gde.batches=2"]
    run = prepared(*options)
    trainer = trainer_of(run, ranks=LAST_GPU)

    def peak_of(work, *arguments):
        torch.cuda.reset_peak_memory_stats(LAST_GPU.device)
        work(*arguments)
        return torch.cuda.max_memory_allocated(LAST_GPU.device)

    with process_settings(LAST_GPU.device, run.config.precision, None):
        step = peak_of(trainer.train_step, first_batch(trainer.loader))
        trainer.optimizer.zero_grad()
        probe = peak_of(trainer.probe.measure, 0)
    print(f"{run.config.precision} step: {step / 1e6:.0f} MB; probe: {probe / 1e6:.0f} MB")
    assert probe < 1.15 * step


def test_a_streamed_folder_trains_with_the_papers_augmentation(run):
    for split in ("train", "val"):
        write_images(f"imagenet/{split}", 16)
    options = ["experiment=paper_basic", "dataset.root=imagenet", "dataset.cache=cache"]
    options += ["epochs=3", "batch_size=8", "dataset.workers=2", "gde.points=2", "gde.batches=2"]
    options += ["warmup_epochs=1", "schedule.cutoff_epoch=1"]
    run("train", *options, "model.depth=2", "output_dir=out")
    assert summary("out")["status"] == "finished"


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_study_runs_on_the_gpu_in_one_precision(run, launcher):
    options = [*TINY, "study=kind", "study.seeds=2", f"hydra/launcher={launcher}"]
    run("sweep", *options, "study.values=[dropout,input]", "output_dir=out")
    folders = list(Path("out/runs").glob("mlp*"))
    assert len(folders) == 10
    for folder in folders:
        assert summary(folder)["device"] == torch.cuda.get_device_name()
        assert json.loads((folder / "identity.json").read_text())["identity"]["precision"] == "fp32"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_the_metrics_of_one(run):
    options = [*TINY, "schedule=none", "model=cnn", "precision=fp32", "optimizer=sgd"]
    run("train", *options, "output_dir=one")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "early_late", "train", *options]
    subprocess.run([*command, "output_dir=two"], check=True)
    assert summary("two")["test_loss"] == pytest.approx(summary("one")["test_loss"], rel=0.02)


def test_measure_gradients_moves_nested_inputs_and_gives_the_cpus_numbers():
    class Net(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs["x"])

    batches = [({"x": torch.randn(8, 4)}, torch.randint(3, (8,))) for _ in range(4)]
    model, loss_fn = Net(4, 3), torch.nn.CrossEntropyLoss()
    on_cpu = measure_gradients(model, loss_fn, batches, batches)
    on_gpu = measure_gradients(model.cuda(), loss_fn, batches, batches)
    assert on_gpu.row() == pytest.approx(on_cpu.row(), rel=1e-4)
