"""How long runs will take here, from timing a few of their steps."""

import gc
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import joblib
import numpy as np
import torch

from early_late.base.console import duration, say, say_unwrapped, short
from early_late.launch.launcher import Launcher
from early_late.launch.speed import speed_ups
from early_late.store.identity import TREATMENT, digest, without
from early_late.training.batches import Loader
from early_late.training.devices import Ranks, pick_device, process_settings
from early_late.training.probe import passes_of_training, reference_examples
from early_late.training.spec import RunSpec
from early_late.training.trainer import Trainer

START_SECONDS = 4  # for workers to start and load the data
# An update is a small part of a step, and making torch's first optimizer takes over a second.
NO_OPTIMIZER: Any = SimpleNamespace(param_groups=[], zero_grad=lambda: None, step=lambda: None)
TIMED_SECONDS = 0.2
TIMED_INPUT_VALUES = 1_000_000  # on a CPU, a larger batch is timed on a part of it


def show_dry_run(stages: list[list[RunSpec]], launcher: Launcher) -> None:
    list_runs([run for runs in stages for run in runs])
    say(describe_cost(stages, launcher))


def list_runs(runs: list) -> None:
    for run in runs:
        status = run.folder.summary()["status"].replace("missing", "new")
        say_unwrapped(f"{status:12}{short(run.folder.path)}")


def describe_cost(stages: list[list[RunSpec]], launcher: Launcher) -> str:
    seconds, count = 0.0, 0
    speeds: dict[str, float] = {}
    for runs in stages:
        pending = [run for run in runs if not run.folder.is_final()]
        stacks = launcher.group(pending)
        for stack in stacks:
            alike = without(stack[0].identity, *TREATMENT, "seed", "gde.", "optimizer.", "data")
            key = digest([alike, len(stack), speed_ups.may_stack(stack[0])])
            if key not in speeds:
                speeds[key] = _seconds_per_example(stack, launcher, len(runs))
            at_once = min(launcher.workers, len(stacks), joblib.cpu_count())
            seconds += speeds[key] * sum(map(_examples, stack)) / at_once
            count += len(stack)
        if stacks:
            seconds += START_SECONDS
    if torch.cuda.is_initialized():  # the workers need its memory
        gc.collect()
        torch.cuda.empty_cache()
    where = "one after the other on this machine" if launcher.kind == "Slurm" else "here"
    return f"{count} runs to train, in roughly {duration(seconds)} {where}."


def _examples(run: RunSpec) -> float:
    """The run's whole work, counted in training examples."""
    config, data = run.config, run.data
    probed = reference_examples(config, data) + 2 * (config.gde.batches or 0) * run.batch_size
    return passes_of_training(config, data) * run.batch_size + probed * len(run.probe_steps)


def _seconds_per_example(stack: list[RunSpec], launcher: Launcher, runs: int) -> float:
    first = stack[0]
    data = first.data
    ranks = Ranks(pick_device("auto" if launcher.kind == "Slurm" else first.config.device))
    size = first.micro_batch_size
    if ranks.device.type == "cpu":  # a GPU takes nearly as long over a part as over the whole
        size = min(size, max(2, TIMED_INPUT_VALUES // int(np.prod(data.train.shape))))
    light = [
        replace(
            run, batch_size=size, config=replace(run.config, accumulation_steps=1, compile=False)
        )
        for run in stack
    ]
    loaders, times = [Loader(run, data, ranks) for run in light], []
    threads = first.config.threads or launcher.threads(runs)
    with process_settings(ranks.device, first.config.precision, threads):
        count = speed_ups.stack_size(loaders[0], len(light))
        trainers = [Trainer(loader) for loader in loaders[:count]]
        trainers[0].optimizer = NO_OPTIMIZER
        with (
            speed_ups.accelerated(trainers) as (trainer, _),
            closing(trainer.loader.training_batches(0)) as batches,
        ):
            # From all over the run, because masks cost time only while a schedule drops.
            for step in np.random.default_rng(0).permutation(first.total_steps)[:100]:
                trainer.step, started = int(step), time.perf_counter()
                trainer.train_step(next(batches))
                next(trainers[0].model.parameters()).sum().item()  # waits for a GPU
                times.append(time.perf_counter() - started)
                if sum(times[1:]) > TIMED_SECONDS:
                    break
    return float(np.mean(times[1:] or times)) / size / len(trainers)
