"""Arrays, a user's Dataset, a user's optimizer, and finished runs from Python."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm.optim
import torch
from helpers import (
    TINY,
    StopAfter,
    assert_same_run,
    edit,
    first_batch,
    prepared,
    summary,
    train_in,
    trainer_of,
    write_images,
    write_module,
)

from early_late import load_results, load_run
from early_late.base.errors import Stopped, UserError
from early_late.data import run_data, user_dataset
from early_late.data.datasets import FILES

RNG = np.random.default_rng(0)
SHORT = ["epochs=3", "batch_size=8", "gde.points=2", "gde.batches=2"]
ARRAYS = ["dataset=arrays", "dataset.path=data.npz", *SHORT]
X, Y = RNG.normal(size=(40, 4)), RNG.integers(3, size=40)


def data_of(*options):
    run_data.forget_data()
    return trainer_of(prepared(*options)).loader.data


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "Y": Y},
        {"x": X, "y": Y[:, None].astype(np.uint8), "names": ["a"]},
        {"x": np.asfortranarray(X), "y": np.eye(3)[Y]},
        {"x": X, "y": np.array(["ant", "bee", "cow"])[Y]},
        {"x": X, "y": 10 * Y - 5},
    ],
)
def test_other_forms_of_the_same_arrays(arrays):
    np.savez("data.npz", x=X, y=Y)
    clean = data_of(*ARRAYS).fingerprint
    np.savez_compressed("data.npz", **arrays)
    assert data_of(*ARRAYS).fingerprint == clean


def test_given_splits_and_pixels_in_any_layout():
    pixels = RNG.integers(256, size=(40, 6, 8, 3), dtype=np.uint8)
    parts = {"train": slice(20), "val": slice(20, 25), "test": slice(25, 40)}
    np.savez(
        "data.npz",
        **{f"{k}_{n}": a[s] for n, s in parts.items() for k, a in (("x", pixels), ("y", Y))},
    )
    data = data_of(*ARRAYS, "augment.flip=true", "dataset.evaluate_on=validation")
    assert np.array_equal(data.held_out.inputs[:, 2], pixels[20:25, :, :, 2])
    assert (len(data.train), len(data_of(*ARRAYS).held_out)) == (20, 15)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X, "b": Y}, "holds a, b"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "y_test"),
        ({"x": X, "y": Y[:30]}, "one entry an example"),
        ({"x": np.where(X > 2, np.nan, X), "y": Y}, "NaN"),
        ({"x": X, "y": Y.astype(float)}, "leaves the task open"),
        ({"x": X, "y": np.arange(40)}, "leaves the task open"),
        ({"x": X.repeat(9, 0), "y": RNG.binomial(200, 0.5, 360)}, "leaves the task open"),
        ({"x": X, "y": RNG.integers(3, size=(40, 2, 2))}, "one class an example"),
        ({"x": X, "y": 0 * Y}, "one class only"),
        ({"x": X.astype(object), "y": Y}, "not objects"),
        ({"x": (9 * X).astype(int), "y": Y}, "store numbers as floats"),
        (None, "a whole .npz"),
    ],
)
def test_arrays_that_cannot_be_read_are_refused(refused, arrays, message):
    np.savez("data.npz", **arrays or {"x": X, "y": Y})
    if arrays is None:
        Path("data.npz").write_bytes(Path("data.npz").read_bytes()[:500])
    assert message in refused("train", *ARRAYS)


DATA = """
import numpy as np, torch
from torch import nn
from torch.utils.data import *

class Points(Dataset):
    classes = ["left", "right"]

    def __init__(self, length=40, noise=0.0, as_dict=False, image_size=3):
        self.x, self.noise, self.as_dict = torch.randn(length, image_size), noise, as_dict

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x, y = self.x[index], int(self.x[index, 0] > 0)
        x = x + self.noise * np.random.normal() if self.noise else x
        if self.as_dict:
            return {"numbers": x, "word": torch.tensor([index % 5]), "label": y, "file": "a.png"}
        return x, y

def splits(noise=0.0):
    return {"train": Points(40, noise), "validation": Points(7), "test": Points(9)}

class TwoInputs(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.words, self.drop = nn.Embedding(5, 3), nn.Dropout()
        self.head = nn.Linear(3, num_classes)

    def forward(self, word, numbers):
        return self.head(self.drop(numbers + self.words(word)[:, 0]))

class Stream(IterableDataset):
    def __iter__(self):
        yield torch.zeros(3), 0

class OwnGenerator(Points):
    def __getitem__(self, index):
        return np.random.default_rng().normal(size=3), index % 2

def from_file():
    return TensorDataset(torch.from_numpy(np.load("x.npy")), torch.arange(40) % 2)

def loader():
    return DataLoader(Points())

def a_pair():
    return random_split(Points(), [30, 10])

def other_classes():
    test = Points()
    test.classes = ["right", "left"]
    return {"train": Subset(Points(), range(30)), "test": test}
"""


def test_a_dataset_keeps_its_splits_its_defaults_and_its_values():
    module = write_module(DATA)
    options = [f"dataset._target_={module}.splits", *SHORT]
    data = data_of(*options)
    assert (len(data.train), len(data.held_out), data.train.classes) == (40, 9, ["left", "right"])
    assert len(data_of(*options, "dataset.evaluate_on=validation").held_out) == 7
    assert torch.equal(data.example[0], data.train.dataset.x[data.train.indices[:2]])
    assert data_of(f"dataset._target_={module}.Points", *SHORT).train.shape == (3,)


@pytest.mark.parametrize("noise", [0, 0.5])
def test_workers_and_stops_change_nothing_also_with_random_transforms(noise):
    options = [f"dataset._target_={write_module(DATA)}.splits", f"+dataset.noise={noise}", *SHORT]
    [whole] = train_in("whole", [prepared(*options)])
    with_workers = prepared(*options, "dataset.workers=1")
    with pytest.raises(Stopped):
        train_in("resumed", [with_workers], stop=StopAfter(25))
    assert_same_run(whole, *train_in("resumed", [with_workers]))
    loader = trainer_of(with_workers).loader
    seen = {
        tuple(x.tolist()) for batch in loader.training_batches(0) for xs, _ in batch for x in xs
    }
    assert len(seen) == (120 if noise else 40)


def test_dict_items_and_integer_inputs(run):
    module = write_module(DATA)
    options = [f"dataset._target_={module}.Points", "+dataset.as_dict=true", "+dataset.length=200"]
    options += [f"model._target_={module}.TwoInputs", *SHORT, "optimizer.lr=0.1"]
    run("train", *options, "output_dir=out")
    assert summary("out")["test_accuracy"] > 85
    inputs = {"word": [[1], [2]], "numbers": [[-3.0, 0, 0], [3.0, 0, 0]]}
    assert load_run("out").predict(inputs).argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize("sampled", [False, True])
def test_changed_data_or_code_makes_a_new_run(monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr(user_dataset, "MAX_READ_BYTES", 600)
        monkeypatch.setattr(user_dataset, "MAX_KEPT_BYTES", 300)
    module, identities = write_module(DATA), []
    changed = X.copy()
    changed[21, 2] += 1
    for x, line in ((X, ""), (X, ""), (changed, ""), (changed, "K = 1\n")):
        np.save("x.npy", x)
        edit(f"{module}.py", "import ", f"{line}import ")
        run_data.forget_data()
        run = prepared(f"dataset._target_={module}.from_file", *SHORT, "dataset.split=random")
        identities.append(str(run.identity))
    assert [identities.index(identity) for identity in identities] == [0, 0, 2, 3]
    assert run.data.train.is_sampled == sampled
    assert first_batch(trainer_of(run).loader)[0][0].dtype == torch.float32


def test_a_run_on_sampled_data_is_reused_only_where_its_folder_is_named(run, refused, monkeypatch):
    monkeypatch.setattr(user_dataset, "MAX_KEPT_BYTES", 300)
    monkeypatch.setattr(user_dataset, "MAX_READ_BYTES", 600)
    np.save("x.npy", X)
    command = ["train", f"dataset._target_={write_module(DATA)}.from_file", *SHORT]
    command += ["dataset.split=random"]
    run(*command)
    [folder] = Path("outputs").iterdir()
    assert f"output_dir={folder} " in refused(*command)
    assert "done already" in run(*command, f"output_dir={folder}")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("Stream", "by index"),
        ("OwnGenerator", "global generator"),
        ("loader", ".dataset"),
        ("a_pair", "a dict of them"),
        ("other_classes", "same order"),
        ("from_file", "x.npy"),
    ],
)
def test_a_dataset_that_cannot_work_is_refused(refused, target, message):
    assert message in refused("train", f"dataset._target_={write_module(DATA)}.{target}")


def test_two_ranks_with_different_numbers_of_tokens_give_the_numbers_of_one(run):
    code = "import torch\ndef load(): return [torch.randint(9, (2 + n % 7,)) for n in range(45)]"
    options = [f"dataset._target_={write_module(code)}.load", "model=gpt_micro", "model.width=8"]
    options += [*SHORT, "batch_size=7", "schedule=none", "optimizer=sgd", "device=cpu"]
    run("train", *options, "output_dir=one")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "early_late", "train", *options]
    subprocess.run([*command, "output_dir=two"], check=True)
    for name in ("epochs.csv", "gradients.csv"):
        one, two = (pd.read_csv(f"{folder}/{name}") for folder in ("one", "two"))
        pd.testing.assert_frame_equal(one, two, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "build"),
    [
        (
            "optimizer._target_=torch.optim.RMSprop +optimizer.alpha=0.9 optimizer.eps=0.001",
            lambda p: torch.optim.RMSprop(p, alpha=0.9, eps=0.001),
        ),
        (
            "optimizer._target_=torch.optim.SGD optimizer.momentum=0.9 +optimizer.nesterov=true",
            lambda p: torch.optim.SGD(p, momentum=0.9, nesterov=True),
        ),
        ("optimizer._target_=timm.optim.Lion", timm.optim.Lion),
        (
            "optimizer=sgd_momentum +optimizer.nesterov=true optimizer.weight_decay=0",
            lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, nesterov=True),
        ),
        (
            "optimizer.eps=0.01 optimizer.weight_decay=0",
            lambda p: torch.optim.AdamW(p, 4e-3, eps=0.01, weight_decay=0),
        ),
    ],
)
def test_an_optimizer_does_what_it_does_in_a_plain_loop(options, build):
    flat = ["warmup_epochs=0", "optimizer.decay=constant", "schedule=none"]
    run = prepared(*TINY, *flat, "model.depth=1", "epochs=1", *options.split())
    plain = trainer_of(run)
    optimizer = build(plain.model.parameters())
    for [(inputs, targets)] in plain.loader.training_batches(0):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(plain.model(inputs), targets).backward()
        optimizer.step()
    trained = load_run(*train_in("runs", [run])).model
    torch.testing.assert_close(trained.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("target", ["torch.optim.Muon", "timm.optim.Muon", "torch.optim.Adafactor"])
def test_an_optimizer_trains_every_parameter_and_resumes_exactly(target):
    run = prepared(
        *TINY, "model=cnn", "dataset.evaluate_on=validation", f"optimizer._target_={target}"
    )
    [whole] = train_in("whole", [run])
    with pytest.raises(Stopped):
        train_in("resumed", [run], stop=StopAfter(40))
    assert_same_run(whole, *train_in("resumed", [run]))
    pairs = zip(load_run(whole).model.parameters(), trainer_of(run).model.parameters(), strict=True)
    assert not any(torch.equal(trained, initial) for trained, initial in pairs)


def test_an_optimizer_that_cannot_work_is_refused(refused):
    assert "Cannot train with LBFGS" in refused(
        "train", *TINY, "optimizer._target_=torch.optim.LBFGS"
    )
    assert "takes no optimizer.betas" in refused(
        "train", "optimizer._target_=torch.optim.RMSprop", "optimizer.betas=[0.9,0.9]"
    )


def test_linear_decay():
    run = prepared(*TINY, "optimizer.decay=linear", "optimizer.min_lr=0", "warmup_epochs=1")
    assert [run.lr_at(step) for step in (3, 8, 16, 20)] == pytest.approx([2e-3, 4e-3, 2e-3, 1e-3])


def test_a_run_predicts_without_its_training_data(run):
    shutil.copy(FILES / "penguins.csv", "birds.csv")
    write_images("photos", 20)
    table = ["dataset=table", "dataset.path=birds.csv", "dataset.target=species"]
    table += ["optimizer.weight_decay=0.05"]
    run("train", *table, "dataset.categorical=[year]", "model.depth=1", *SHORT, "output_dir=table")
    folder = ["dataset=folder", "dataset.root=photos", "dataset.cache=cache", "model=cnn"]
    run("train", *folder, *SHORT, "output_dir=folder")
    birds = pd.read_csv("birds.csv").dropna()
    Path("birds.csv").unlink()
    Path("photos").rename("moved")
    shutil.rmtree("cache")

    loaded = load_run("table")
    names = np.array(loaded.classes)[loaded.predict(birds[birds.columns[::-1]]).argmax(1)]
    assert np.mean(names == birds["species"]) > 0.97
    assert (len(loaded.epochs), len(loaded.gradients)) == (3, 2)
    with pytest.raises(UserError, match="'island' is 'Atlantis' in data row 1"):
        loaded.predict(birds.assign(island="Atlantis"))
    loaded = load_run("folder")
    outputs = loaded.predict(["moved/light/0.png", "moved/dark/0.png"])
    assert [loaded.classes[index] for index in outputs.argmax(1)] == ["light", "dark"]


def test_predictions_give_the_recorded_accuracy_and_an_edited_model_is_refused(run, monkeypatch):
    run("train", *TINY, "output_dir=out")
    with np.load(FILES / "fashion14.npz") as arrays:
        hits = (
            load_run("out").predict(arrays["test_images"]).argmax(1).numpy()
            == arrays["test_labels"]
        )
    assert 100 * hits.mean() == pytest.approx(summary("out")["test_accuracy"], abs=0.03)
    monkeypatch.setattr(torch.Tensor, "relu_", torch.Tensor.tanh)
    with pytest.raises(UserError, match="no longer computes"):
        load_run("out")


def test_folders_of_the_first_format_load(unpack_release):
    unpack_release(1)
    results = load_results("sweep")
    pd.testing.assert_frame_equal(results.drop(columns="path"), pd.read_csv("sweep/results.csv"))
    loaded, birds = load_run(results["path"][0]), pd.read_csv(FILES / "penguins.csv").dropna()
    names = np.array(loaded.classes)[loaded.predict(birds).argmax(1)]
    accuracy = 100 * np.mean(names == birds["species"].str.lower())
    assert accuracy == pytest.approx(results["train_accuracy"][0], abs=3)


@pytest.mark.parametrize("command", ["sweep", "diagnose"])
@pytest.mark.usefixtures("no_launcher")
def test_a_study_runs_on_a_users_data_task_and_optimizer(run, command):
    code = "import torch\ndef load(): return [(x, x[0] * x[1]) for x in torch.randn(400, 2)]"
    options = [f"dataset._target_={write_module(code)}.load", "task.metric=mae", *SHORT]
    options += ["optimizer._target_=torch.optim.RMSprop", "model.depth=1", "output_dir=out"]
    if command == "sweep":
        options += ["study.seeds=2", "study.values=[1]"]
    else:
        options += ["diagnose.seeds=2", "diagnose.search_seeds=1", "diagnose.rate_factors=[1]"]
        options += ["diagnose.cutoff_shares=[0.5]", "diagnose.lr_factors=[]", "optimizer.lr=0.02"]
    assert "Test MAE" in " ".join(run(command, *options).split())
    assert load_results("out")["test_mae"].notna().all()
