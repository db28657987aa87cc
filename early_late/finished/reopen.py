"""Open a finished run again, from its folder alone."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from early_late.base.errors import UserError, as_user_error
from early_late.config.compose import Composer
from early_late.config.overrides import key_of
from early_late.config.schema import Config
from early_late.launch.speed import speed_ups
from early_late.models.setup import model_of
from early_late.store.folder import Row, RunFolder
from early_late.store.identity import DATA_LAYOUT, changed_keys, differences
from early_late.store.migrations.records import upgrade_config
from early_late.training.batches import Loader
from early_late.training.checkpoint import load_checkpoint, restore_model
from early_late.training.devices import Ranks, pick_device, process_settings
from early_late.training.evaluation import evaluate
from early_late.training.history import Evaluation, metrics_of
from early_late.training.prepare import prepare
from early_late.training.spec import RunSpec

RESTORE_ADVICE = "Restore its code and the files that it reads, or the versions in summary.json."


def finished_run(path: Path, overrides: list[str]) -> tuple[Config, dict[str, Any]]:
    """Its config, and its checkpoint with the weights that were evaluated under `model`."""
    folder = RunFolder(path)
    if not folder.description():
        raise UserError(f"{path} is not a run's folder. In a sweep, the runs are under runs/.")
    status = folder.summary()["status"]
    if status != "finished":
        advice = "" if status == "diverged" else " Run its train command again to finish it."
        raise UserError(f"The run in {path} is {status}, not finished.{advice}")
    if not (path / "config.yaml").is_file():
        raise UserError(f"{path / 'config.yaml'} is missing. Restore it from a copy.")
    checkpoint = load_checkpoint(folder.checkpoint)
    if "model_ema" in checkpoint:
        checkpoint["model"] = checkpoint["model_ema"]

    config = Composer(["device=auto", *overrides], path, upgrade=upgrade_config).config()
    config.output_dir = str(path)
    # The checkpoint replaces the starting weights, so their source may be gone.
    config.model["checkpoint"] = None
    if config.model["_target_"].endswith("zoo.from_timm"):
        config.model["pretrained"] = False
    return config, checkpoint


def load_trained_weights(model: nn.Module, checkpoint: dict[str, Any], path: Path) -> None:
    with as_user_error(f"The weights in {path} do not fit today's model", f"\n{RESTORE_ADVICE}"):
        restore_model(model, checkpoint)


def reopen(path: Path, overrides: list[str]) -> tuple[nn.Module, Loader, Row]:
    """The model, its data and its metrics, which are measured again to prove that it is the same.

    `overrides` say where the data has moved to, or choose a device.
    """
    config, checkpoint = finished_run(path, overrides)
    run = replace(prepare(config, for_training=False), folder=RunFolder(path))
    # Code may differ, since the metrics show whether that matters.
    keys = ("data", DATA_LAYOUT, *map(key_of, overrides))
    then, now = (
        {key: identity[key] for key in keys if key in identity}
        for identity in (run.folder.identity_beside(run.identity), run.identity)
    )
    if changed_keys(then, now):
        raise UserError(
            f"This differs from what {path} was trained with, in {differences(then, now)}.\n"
            "Restore it. If the data has moved, add dataset.root=... or dataset.path=..."
        )
    loader = Loader(run, run.data, Ranks(pick_device(config.device)))
    model = model_of(run.config, run.data)
    load_trained_weights(model, checkpoint, path)
    evaluation = evaluate_alone(model, loader)
    _check_against_record(run, evaluation)
    return model, loader, metrics_of(run, evaluation)


def evaluate_alone(
    model: nn.Module, loader: Loader, splits: Collection[str] = ("train", "test")
) -> Evaluation:
    """Evaluate with training's kernels and batches, since a model may draw random numbers."""
    config, device = loader.run.config, loader.ranks.device
    with (
        process_settings(device, config.precision, config.threads),
        speed_ups.tuned(model.to(device), loader),
    ):
        return evaluate(loader.calling(model), loader, splits)


def _check_against_record(run: RunSpec, evaluation: Evaluation) -> None:
    summary = run.folder.summary()
    # Another device or library rounds differently, which may also tip a single example.
    coarse = run.config.precision == "bf16" or summary["device"] != "cpu"
    tolerance = 0.02 if coarse else 0.002
    for metric in reversed(run.metrics):
        scores = evaluation["test"][metric.name]
        measured, recorded = float(scores.mean(dtype=float)), summary[metric.column()]
        one_example = float(abs(scores).max()) / len(scores)
        if not math.isclose(measured, recorded, rel_tol=tolerance, abs_tol=1.001 * one_example):
            raise UserError(
                f"{run.folder.path} now measures {metric.spell(measured)} in {metric.label}, but "
                f"training recorded {metric.spell(recorded)}: this is not the trained model.\n"
                + RESTORE_ADVICE
            )
