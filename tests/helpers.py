import json
import sys
import uuid
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from early_late.config import parts
from early_late.config.compose import Composer
from early_late.launch.placing import claim, place
from early_late.launch.runner import StopRequest, train_runs
from early_late.store import hashes
from early_late.studies.plan import plan_study
from early_late.studies.trainer_recipe import TrainerRecipe
from early_late.training.batches import Loader
from early_late.training.devices import Ranks
from early_late.training.prepare import prepare
from early_late.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "early_late"]
TINY = ["dataset.train_size=512", "batch_size=64", "epochs=3", "gde.points=3", "gde.batches=2"]
PENGUINS = ["experiment=penguins", "model=mlp", "model.depth=1", "model.width=8", "epochs=3"]
PENGUINS += ["dropout.kind=dropout", "gde.points=2", "gde.batches=2"]
CPU = Ranks(torch.device("cpu"))


class StopAfter(StopRequest):
    """Asks to stop at the nth time that the trainer looks: in a step, an evaluation or a probe."""

    def __init__(self, looks):
        super().__init__()
        self.looks = looks

    def __bool__(self):
        self.looks -= 1
        return self.looks < 0


def prepared(*overrides):
    return prepare(Composer(["device=cpu", *overrides]).config())


def plan_of(*overrides, config_dir=None):
    return plan_study(TrainerRecipe(Composer(list(overrides), config_dir)))


def trainer_of(run, ranks=CPU):
    return Trainer(Loader(run, run.data, ranks))


def first_batch(loader):
    with closing(loader.training_batches(0)) as batches:
        return list(next(batches))


def step_once(trainer):
    trainer.train_step(first_batch(trainer.loader))


def train_in(folder, runs, watch=lambda *_: None, stop=None, ranks=CPU):
    for run in place(runs, Path(folder).absolute()):
        claim(run)
    train_runs(runs, ranks, StopRequest() if stop is None else stop, watch)
    return [run.folder.path for run in runs]


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def weights(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)["model"]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def assert_same_run(first, second):
    assert_same_weights(first, second)
    for name in ("epochs.csv", "gradients.csv"):
        assert (Path(first) / name).read_text() == (Path(second) / name).read_text()


def write_module(text):
    name = f"m{uuid.uuid4().hex}"
    Path(f"{name}.py").write_text(text)
    return name


def edit(file, old, new):
    """Change a file, and forget what this process has imported, as the next command would."""
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new, 1))
    parts.IMPORTED_AT.clear()
    hashes._as_imported.clear()


def write_images(root, per_class=8, classes=("dark", "light"), size=20, suffix=".png"):
    rng = np.random.default_rng(0)
    for level, name in enumerate(classes):
        folder = Path(root) / name
        folder.mkdir(parents=True)
        for index in range(per_class):
            pixels = rng.integers(0, 100, (size, size + index, 3)) + 150 * level // len(classes)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}{suffix}")
