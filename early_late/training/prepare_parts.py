"""Build and try a run's schedule, task and optimizer before it trains."""

import io
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from early_late.base.errors import UserError, as_user_error
from early_late.config import parts
from early_late.config.adapted import is_pretrained, table_weight_decay
from early_late.config.schema import Config, DatasetConfig
from early_late.data.datasets import KEYS_READ, SPLIT_KEYS
from early_late.data.run_data import Data
from early_late.dropout.schedules import shortest_cutoff
from early_late.tasks.metric import LOSS, Metric
from early_late.tasks.task import Task
from early_late.training.optimizer import build_optimizer

TRIED_STEPS = 2000  # of a schedule: the first so many, and as many spread over the run


def unused_keys(config: Config) -> list[str]:
    """The keys that this run's parts do not take. To set one is an error, except for a schedule."""
    unused, dataset = [], config.dataset
    read = KEYS_READ.get(dataset.name, ())
    if dataset._target_:
        read = ("workers", "pad_id", *SPLIT_KEYS)  # by data/user_dataset.py
    for key in parts.unused_arguments("dataset", dataset):
        if key in read:
            continue
        if getattr(dataset, key) not in (None, getattr(DatasetConfig, key)):
            owners = [name for name in ("folder", "table", "text") if key in KEYS_READ[name]]
            other = f", or use dataset={' or '.join(owners)}" if owners else ""
            raise UserError(f"dataset.{key} has no effect on {dataset.name}. Remove it{other}.")
        unused.append(f"dataset.{key}")
    for key in parts.unused_arguments("optimizer", config.optimizer):
        if getattr(config.optimizer, key):
            raise UserError(f"{config.optimizer.name} takes no optimizer.{key}. Set it to null.")
        unused.append(f"optimizer.{key}")

    if config.max_piece_size:  # so that the run may resume on another number of processes
        unused.append("accumulation_steps")

    taken = parts.parameters_of("schedule", config.schedule)
    keys = {
        "cutoff_step": "schedule.cutoff_epoch",
        "shape": "schedule.shape",
        "rate": "dropout.rate",
    }
    unused += [key for argument, key in keys.items() if argument not in taken]
    if config.schedule.name == "none":
        unused += ["dropout.kind", "dropout.exclude"]
        if not config.dropout.include:  # it may name rates that would otherwise stay as built
            unused.append("dropout.include")
    return unused


def schedule(config: Config, epochs: int, steps_per_epoch: int) -> Callable[[int], float]:
    """The drop rate as a function of the step. This also fills in the cutoff."""
    name, total_steps = config.schedule.name, epochs * steps_per_epoch
    taken = parts.parameters_of("schedule", config.schedule)
    if total_steps < 3 and taken.keys() & {"cutoff_step", "total_steps"}:
        raise UserError(f"{total_steps} steps are too few for schedule={name}. Raise epochs.")
    facts = {"rate": config.dropout.rate, "total_steps": total_steps}
    facts["steps_per_epoch"] = steps_per_epoch
    if clashes := config.schedule.options.keys() & {*facts, "cutoff_step", "step"}:
        raise UserError(
            f"schedule.{min(clashes)} comes from the run, and cannot be an option. Set "
            "dropout.rate, schedule.cutoff_epoch or epochs, or give your option another name."
        )
    if "cutoff_step" in taken:
        config.schedule.cutoff_epoch = _cutoff_epoch(config, epochs, steps_per_epoch)
        facts["cutoff_step"] = round(config.schedule.cutoff_epoch * steps_per_epoch)
    bound = parts.bind_part("schedule", config.schedule, facts)
    # Hydra's own partial takes 70 µs a call, which would add a fifth to the default sweep.
    rate_at = partial(bound.func, **bound.keywords)

    spread = np.linspace(0, total_steps - 1, TRIED_STEPS).astype(int).tolist()
    steps = sorted({*range(min(total_steps, TRIED_STEPS)), *spread})
    with as_user_error(f"schedule={name} fails"):
        rates = {step: float(rate_at(step)) for step in steps}
    for step, rate in rates.items():
        if not 0 <= rate < 1:
            raise UserError(
                f"schedule={name} gives {rate:g} at step {step}. A schedule returns the "
                "probability of dropping: at least 0 and below 1."
            )
    if name != "none" and config.dropout.rate > 0 and not any(rates.values()):
        raise UserError(f"schedule={name} is 0 at every step. For no dropout, use schedule=none.")
    return rate_at


class ScheduleOptions:
    """In a grid over schedules, each takes the options that it knows. Some schedule must."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.taken: set[str] = set()

    def keep_known(self, config: Config) -> None:
        schedule = config.schedule
        parts.parameters_of("schedule", schedule)  # refuses an unknown name
        self.seen.update(schedule.options)
        for key in parts.unknown_options("schedule", schedule.target_path, schedule.options):
            del schedule.options[key]
        self.taken.update(schedule.options)

    def refuse_unknown(self) -> None:
        if unknown := self.seen - self.taken:
            raise UserError(parts.unknown_option_message("schedule", min(unknown)))


def task(config: Config, data: Data) -> tuple[Task, list[Metric]]:
    """The task, and the metrics to log: the loss, its default one, and the chosen one."""
    config.task.name = config.task.name or data.source.task
    facts = data.facts | {"label_smoothing": config.label_smoothing}
    if data.source.task == "classification":
        facts["class_counts"] = data.targets[0].bincount(minlength=len(data.train.classes)).tolist()
    if data.source.task == "regression":
        facts["target_std"] = data.train.target_std
    bound = parts.bind_part("task", config.task, facts)
    if config.task.class_weights is not None and "class_weights" not in bound.keywords:
        raise UserError(f"task={config.task.name} takes no task.class_weights. Remove them.")
    if config.label_smoothing and "label_smoothing" not in bound.keywords:
        raise UserError(f"task={config.task.name} takes no label_smoothing. Set it to 0.")
    with as_user_error(f"Cannot build task={config.task.name}"):
        built = bound()
    if not isinstance(built, Task):
        raise UserError(f"task._target_={config.task.target_path} must give an early_late Task.")
    offered = {metric.name: metric for metric in built.metrics}
    config.task.metric = config.task.metric or built.metrics[0].name
    if config.task.metric not in offered:
        raise UserError(
            f"task.metric={config.task.metric} is unknown for {config.task.name}. "
            f"Use one of {', '.join(offered)}."
        )
    return built, list(dict.fromkeys([LOSS, built.metrics[0], offered[config.task.metric]]))


def trivial_predictor(task: Task, metrics: list[Metric], data: Data) -> dict[str, Any]:
    """Its name and scores, for the run's summary. Empty if the task has none."""
    scores = task.trivial_scores(*data.targets)
    columns = {metric.column(): scores[metric.name] for metric in metrics if metric.name in scores}
    return {"name": task.trivial_predictor} | columns if columns else {}


def fill_in_optimizer(config: Config, model: nn.Module, data: Data) -> None:
    """Replace each null with its default, so that the run's folder records it."""
    optimizer, taken = config.optimizer, parts.parameters_of("optimizer", config.optimizer)
    if optimizer.lr is None and optimizer._target_ is None and is_pretrained(config.model):
        optimizer.lr = _finetuning_lr(config, model)
    is_our_adamw = optimizer._target_ is None and optimizer.name == "adamw"
    if optimizer.weight_decay is None and is_our_adamw and config.dataset.name == "table":
        # With the validation rows, so that a study chooses and confirms at one value.
        rows = config.dataset.train_size or data.available
        optimizer.weight_decay = table_weight_decay(rows, len(data.train.classes))
    for key in (entry.name for entry in fields(optimizer) if entry.metadata.get("argument")):
        if key in taken and getattr(optimizer, key) is None:
            default = taken[key].default
            if isinstance(default, int | float):
                setattr(optimizer, key, default)
            elif key == "betas" and isinstance(default, tuple) and None not in default:
                optimizer.betas = list(default)
    if optimizer.lr is None:
        raise UserError(f"{optimizer.name} needs a learning rate. Set optimizer.lr.")


def _finetuning_lr(config: Config, model: nn.Module) -> float:
    """Values in common use, which docs/results.md compares. BatchNorm allows larger steps."""
    if config.optimizer.name == "sgd":
        return 0.003 if config.optimizer.momentum else 0.03
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        return 1e-3
    return 5e-5 if config.model["_target_"].endswith(".from_pretrained") else 3e-4


def check_optimizer(config: Config, model: nn.Module) -> None:
    if config.optimizer._target_ is None and not config.optimizer.options:
        return  # ours need no trial, and the first one that is built takes torch a second
    with as_user_error(f"Cannot train with {config.optimizer.name}"):
        optimizer = build_optimizer(config.optimizer, model)
        if hasattr(optimizer, "eval"):
            raise TypeError("it keeps other weights for evaluation, which we would not measure.")
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        optimizer.step()
        saved = io.BytesIO()  # a checkpoint must open without running code
        torch.save(optimizer.state_dict(), saved)
        torch.load(io.BytesIO(saved.getvalue()), weights_only=True)


def share_of(epochs: int, share: float) -> float:
    """Rounded, so that a sixth of 12 is 2 and not 2.0000000004."""
    return float(f"{share * epochs:.4g}")


def _cutoff_epoch(config: Config, epochs: int, steps_per_epoch: int) -> float:
    cutoff, total_steps = config.schedule.cutoff_epoch, epochs * steps_per_epoch
    if cutoff is None:
        cutoff = share_of(epochs, config.schedule.cutoff_share)
        wanted_steps = round(cutoff * steps_per_epoch)
        steps = min(max(wanted_steps, 2), total_steps - 1)
        return cutoff if steps == wanted_steps else steps / steps_per_epoch
    steps = round(cutoff * steps_per_epoch)
    if steps >= total_steps:
        raise UserError(
            f"schedule.cutoff_epoch={cutoff:g} is at or past the end of the run. "
            f"Choose one below epochs={epochs}, or raise epochs."
        )
    shortest = shortest_cutoff(config.schedule.name, config.schedule.shape)
    if steps < shortest:
        raise UserError(
            f"schedule.cutoff_epoch={cutoff:g} is {steps} steps, too short to drop "
            f"anything. Use {shortest / steps_per_epoch:.2g} or more."
        )
    return cutoff
