"""The work that benchmark.py times, and the same work for B in hand_written.py."""

import copy
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from hand_written import InMemory, Recipe, Streamed
from PIL import Image
from torch import nn

from early_late.config.compose import Composer
from early_late.config.schema import AugmentConfig
from early_late.data.splits import Request, Split
from early_late.dropout.layers import Dropout
from early_late.models.setup import set_up_model
from early_late.models.small import MLP
from early_late.studies.plan import plan_study
from early_late.studies.trainer_recipe import TrainerRecipe
from early_late.training.batches import Loader
from early_late.training.devices import Ranks
from early_late.training.evaluation import evaluation_sets
from early_late.training.spec import RunSpec

SCRIPTS = Path(__file__).resolve().parent
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
# Without these, B's time swings by a half.
RAISED_THRESHOLDS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


@dataclass(frozen=True)
class Work:
    overrides: str  # {root} is a folder with the made-up data
    sweep: str  # shortens the sweep to about a minute of B
    evaluation_size: int = 256  # B's

    def words(self, root: str, *more: str) -> list[str]:
        return " ".join([self.overrides, *more]).format(root=root).split()


FOLDER = "dataset=folder dataset.root={root}/images dataset.cache={root}/cache dataset.stream=true"
COLOUR = "dataset=arrays dataset.path={root}/colour.npz batch_size=128"
FOUR_RUNS = "study.seeds=1 study.values=[0.25,0.5] epochs=1"
WORK = {
    "mlp": Work("model=mlp", "study.seeds=10", 2048),
    "mlp_wide": Work("model=mlp_wide", "study.seeds=1", 2048),
    "cnn": Work("model=cnn", "study.seeds=1", 1024),
    "vit_micro": Work("model=vit_micro", "study.seeds=1 epochs=2 dataset.train_size=20480"),
    "resnet_micro": Work("model=resnet_micro", "study.seeds=1 epochs=2 dataset.train_size=40960"),
    "gpt_micro": Work("experiment=language", "study.seeds=1 dataset.train_size=12000", 64),
    "convnet": Work(
        "model._target_=stock_models.convnet", "study.seeds=1 epochs=2 dataset.train_size=40960"
    ),
    "encoder": Work(
        "model._target_=stock_models.Encoder", "study.seeds=1 epochs=2 dataset.train_size=20480"
    ),
    "folder": Work(f"{FOLDER} dataset.image_size=32 model=cnn", "study.seeds=1 epochs=4"),
    "table": Work("dataset=table dataset.path={root}/table.csv dataset.target=y", "", 2048),
    "regression": Work("dataset=arrays dataset.path={root}/arrays.npz model=cnn", "study.seeds=1"),
    "dataset": Work("dataset._target_=stock_models.dataset", "study.seeds=4", 2048),
    "rmsprop": Work(
        "optimizer._target_=torch.optim.RMSprop optimizer.lr=0.001", "study.seeds=1", 2048
    ),
    "own_mlp": Work("model._target_=stock_models.mlp", "study.seeds=1", 2048),
    "resnet18": Work(f"{COLOUR} model=timm model.name=resnet18", FOUR_RUNS, 128),
    "vit_192": Work(f"{COLOUR} model=vit_tiny model.depth=4 model.patch_size=8", FOUR_RUNS, 128),
}


def write_images(root: Path, count: int) -> None:
    """Small JPEGs, darker in one class than in the other."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = root / ("test" if index % 10 < 2 else "train") / f"class{index % 2}/{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 236, (8, 8, 3), np.uint8) + 20 * (index % 2)
        Image.fromarray(pixels).resize((192, 160)).save(path)


def write_table(path: Path) -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(20_000, 30)).round(4)).add_prefix("x")
    table["y"] = np.where(table["x0"] * table["x1"] + table["x2"] > 0, "yes", "no")
    table.to_csv(path, index=False)


def write_arrays(path: Path) -> None:
    """Two targets an image, each of variance 1, so that both sides' losses compare."""
    x = np.random.default_rng(0).normal(size=(20_000, 1, 14, 14)).astype(np.float32)
    np.savez(path, x=x, y=x[:, 0, :2].sum(2) / 14**0.5)


def write_colour_images(path: Path) -> None:
    """Of CIFAR's size. Brighter ones are of higher classes."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=6400)
    x = rng.integers(200, size=(len(y), 3, 32, 32)) + 6 * y[:, None, None, None]
    np.savez(path, x=x.astype(np.uint8), y=y)


def runs_of_sweep(words: list[str]) -> list[RunSpec]:
    composer = Composer(words)
    config = composer.config()
    arms = plan_study(TrainerRecipe(composer)).arms
    return [arm.run for _ in range(config.study.seeds) for arm in arms]


def recipe_of(runs: list[RunSpec], evaluation_size: int) -> Recipe:
    """B gets its data and its schedules ready-made."""
    run, data = runs[0], runs[0].data
    dataset, steps = run.config.dataset, range(run.total_steps)
    if dataset.stream:
        train, test = (
            Streamed(f"{dataset.root}/{s}", dataset.image_size) for s in ("train", "test")
        )
        evaluated = [train, test]
    else:
        train = _in_memory(data.train, np.arange(len(data.train)))
        sets = evaluation_sets(Loader(run, data, Ranks(torch.device("cpu")))).values()
        evaluated = [
            train if split is data.train and len(rows) == len(split) else _in_memory(split, rows)
            for split, rows in sets
        ]
    rates = [[run.rate_at(step) for step in steps] for run in runs]
    return Recipe(
        model=_with_stock_layers(set_up_model(run.config, data)[0]),
        train=train,
        evaluated=evaluated,
        batch_size=run.batch_size,
        evaluation_size=evaluation_size,
        weight_decay=run.config.optimizer.weight_decay or 0.0,
        uses_rmsprop=run.config.optimizer._target_ == "torch.optim.RMSprop",
        learning_rates=[run.lr_at(step) for step in steps],
        evaluation_steps={step + 1 for step in steps if run.evaluates_at(step + 1)},
        runs=sorted(rates, key=np.count_nonzero),  # so that the processes get equal loads
    )


def time_b(recipe: Recipe, processes: int, threads: int) -> tuple[float, float]:
    """Seconds from the start of Python, and the mean test loss."""
    environment = ENVIRONMENT | RAISED_THRESHOLDS | {"OMP_NUM_THREADS": str(threads)}
    with tempfile.NamedTemporaryFile() as file:
        torch.save(recipe, file.name)
        program = [sys.executable, SCRIPTS / "hand_written.py", file.name]
        started = time.perf_counter()
        workers = [
            subprocess.Popen(
                [*program, str(number), str(processes)], stdout=subprocess.PIPE, env=environment
            )
            for number in range(processes)
        ]
        losses = [float(loss) for worker in workers for loss in worker.communicate()[0].split()]
        seconds = time.perf_counter() - started
    if len(losses) != len(recipe.runs):
        raise SystemExit("B failed.")
    return seconds, float(np.mean(losses))


def _in_memory(split: Split, rows: np.ndarray) -> InMemory:
    [(inputs, targets)] = split.batches([Request(rows)], AugmentConfig(), torch.device("cpu"))
    return InMemory(inputs, targets)


def _with_stock_layers(model: nn.Module) -> nn.Module:
    if isinstance(model, MLP):
        blocks = [[linear, nn.ReLU(inplace=True), nn.Dropout()] for linear in model.hidden]
        return nn.Sequential(nn.Flatten(), *(layer for b in blocks for layer in b), model.head)
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Dropout):
            model.set_submodule(name, nn.Identity() if layer.per_sample else nn.Dropout())
    return model
