"""What makes a GPU slow, counted without one: operations, and copies that are waited for."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from helpers import TINY, first_batch, plan_of, prepared, train_in, trainer_of, write_module
from torch.utils._python_dispatch import TorchDispatchMode

from early_late.fast import stacking
from early_late.fast.mlp_stack import MLPStack
from early_late.launch.gpu_sharing import PROCESS_BYTES, memory_needed, with_shared_gpus
from early_late.launch.launcher import Launcher
from early_late.training.batches import Loader
from early_late.training.devices import Ranks

META = torch.device("meta")
ONE_GPU = Launcher("Joblib", {"n_jobs": 1}, workers=1, gpus=1, may_share_gpus=True)


class Operations(TorchDispatchMode):
    """Counts those that would start a kernel, and the blocking copies to another device."""

    count = blocking_copies = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.__name__
        if not (func.is_view or name.startswith(("empty", "_unsafe_view", "_record_function"))):
            self.count += 1
        moves = name.startswith("_to_copy") and kwargs.get("device") not in (None, args[0].device)
        if moves and not kwargs.get("non_blocking"):
            self.blocking_copies += 1
        return func(*args, **kwargs)


def operations_of(work):
    with Operations() as operations:
        work()
    return operations.count


@pytest.fixture
def stacks_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("early_late.fast.mlp_stack.is_cpu", lambda loader: False)


@pytest.mark.usefixtures("stacks_as_on_a_gpu")
def test_the_default_sweep_takes_under_400_000_operations():
    runs = [arm.run.with_seed(seed, probe=False) for arm in plan_of().arms for seed in range(10)]
    [job] = ONE_GPU.group(runs)
    stack = MLPStack([trainer_of(run) for run in job], "default")
    batches = stack.loader.training_batches(0)
    stack.train_step(next(batches))
    step = operations_of(lambda: stack.train_step(next(batches)))  # the dearest: all arms drop
    total = step * runs[0].total_steps + operations_of(stack._evaluate) * runs[0].epochs
    assert total < 400_000


@pytest.mark.usefixtures("stacks_as_on_a_gpu")
@pytest.mark.parametrize("library", ["default", "onednn"])  # a cluster's job may land on a CPU
def test_seeds_that_share_a_stack_get_their_own_results(monkeypatch, library):
    if library == "onednn":  # only some CPUs would choose it, so its path is forced
        monkeypatch.setattr("early_late.fast.mlp_stack.onednn_products", nullcontext)
        monkeypatch.setattr(stacking, "stack_size", lambda loader, count: count)
        monkeypatch.setattr(
            stacking, "_passing_library", lambda x: stacking.may_stack(x.run) and library
        )
    arms = [prepared(*TINY, f"schedule={name}", "label_smoothing=0.1") for name in ("none", "late")]
    runs = [arm.with_seed(seed, probe=True) for arm in arms for seed in (0, 1)]
    [job] = ONE_GPU.group(runs)
    together = train_in("together", job)
    for run, folder in zip(job, together, strict=True):
        # Clipping at such a norm changes nothing, but takes the plain step.
        plain = replace(run, config=replace(run.config, clip_grad_norm=1e9))
        [alone] = train_in("alone", [plain])
        assert "a stack" in (folder / "train.log").read_text()
        for name in ("epochs.csv", "gradients.csv"):
            tables = [pd.read_csv(path / name) for path in (folder, alone)]
            pd.testing.assert_frame_equal(*tables, rtol=5e-3)


def test_augmented_seeds_do_not_share_a_stack():
    run = prepared(*TINY, "augment.flip=true")
    assert len(ONE_GPU.group([run.with_seed(seed, probe=False) for seed in range(3)])) == 3


def test_a_step_of_vit_micro_takes_250_operations_at_most():
    trainer = trainer_of(prepared("model=vit_micro", "precision=bf16", "batch_size=8"))
    trainer.step, batch = trainer.run.cutoff_step, first_batch(trainer.loader)
    trainer.train_step(batch)
    count = operations_of(lambda: trainer.train_step(batch))
    assert count <= 250


def test_augmentation_and_ddp_wait_for_no_copy(monkeypatch):
    # Only CUDA is sent to without waiting, so let the meta device pass for it.
    for module in ("data.splits", "data.augment", "training.devices"):
        send = lambda tensor, device: tensor.to(device, non_blocking=True)  # noqa: E731
        monkeypatch.setattr(f"early_late.{module}.send", send)
    monkeypatch.setattr("early_late.base.randomness.seed_torch", lambda *_: None)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda tensor: None)
    augment = ["augment.crop=true", "augment.flip=true", "augment.erase=0.5", "ema_decay=0.9"]
    augment.append("gde.enabled=false")
    trainer = trainer_of(prepared(*TINY, "model=cnn", *augment), ranks=Ranks(META))
    batches = trainer.loader.training_batches(0)
    list(next(batches))
    with Operations() as operations:
        [(inputs, _)] = next(batches)
        trainer.ema.update()
        Ranks(META, size=2).mean(64)
        assert inputs.is_meta and operations.blocking_copies == 0
        torch.zeros(1).to(META)
    assert operations.blocking_copies == 1


@pytest.mark.parametrize("slow", ["augment.randaugment=9", "own dataset"])
def test_slow_batches_come_from_workers_and_stay_the_same(monkeypatch, slow):
    if slow == "own dataset":
        name = write_module(
            "import torch\n"
            "class Noisy(torch.utils.data.Dataset):\n"
            "    def __len__(self): return 200\n"
            "    def __getitem__(self, i): return torch.randn(4) + i, i % 2\n"
        )
        run = prepared(f"dataset._target_={name}.Noisy", "dataset.split=random")
    else:
        run = prepared(*TINY, slow)
    workers, loader = [], torch.utils.data.DataLoader

    def noting_workers(*arguments, **options):
        workers.append(options["num_workers"])
        return loader(*arguments, **options | {"num_workers": 1, "multiprocessing_context": "fork"})

    expected = first_batch(Loader(run, run.data, Ranks(torch.device("cpu"))))
    monkeypatch.setattr("early_late.data.streaming.DataLoader", noting_workers)
    monkeypatch.setattr("early_late.data.streaming.send", lambda value, device: value)
    for threads in (1, 64):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        batch = first_batch(Loader(run, run.data, Ranks(META)))
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
    assert workers == [1, 16]


def test_the_memory_of_a_run_follows_its_batch():
    small, large = (memory_needed(prepared("model=cnn", f"batch_size={n}")) for n in (256, 2304))
    # For each example, the backward pass needs at least the input and three layers' outputs.
    values = 14 * 14 + 16 * 7 * 7 + 32 * 4 * 4 + 64
    assert 4 * values < (large - small) / 2048 < 4 * values * 10
    assert small > PROCESS_BYTES


@pytest.mark.parametrize(
    ("model", "free_gib", "cores", "workers"),
    [
        ("cnn", 80, 16, 4),
        ("cnn", 80, 2, 2),
        ("cnn", 3.5, 16, 3),
        ("cnn", 1, 16, 1),
        ("mlp", 80, 16, 1),
    ],
)
def test_small_runs_share_a_gpu_as_far_as_it_allows(monkeypatch, model, free_gib, cores, workers):
    properties = SimpleNamespace(total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (int(free_gib * 2**30), 80 << 30))
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    run = prepared(f"model={model}")
    runs = [run.with_seed(seed, probe=False) for seed in range(8)]
    shared = with_shared_gpus(ONE_GPU, runs)
    assert shared.workers == shared.node["n_jobs"] == workers
    assert with_shared_gpus(replace(ONE_GPU, may_share_gpus=False), runs).workers == 1
