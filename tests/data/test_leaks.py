"""Held-out examples are new to the model, however the data comes."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import summary, write_images, write_module
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from early_late.config.compose import Composer
from early_late.data import run_data
from early_late.data.images import folder

TABLE = ["dataset=table", "dataset.path=data.csv", "dataset.target=y"]
ARRAYS = ["dataset=arrays", "dataset.path=data.npz"]
FOLDER = ["dataset=folder", "dataset.root=images", "dataset.cache=cache", "dataset.image_size=8"]
VALIDATION = "dataset.evaluate_on=validation"
DATASET = """
import numpy as np
def load():
    file = np.load("data.npz")
    items = lambda s: list(zip(file["x" + s], file["y" + s]))
    return items("") if "x" in file else {"train": items("_train"), "test": items("_test")}
"""


def data_of(*options):
    run_data.forget_data()
    return run_data.data_of(Composer(list(options)).config())


def inputs_of(split):
    return [point.tobytes() for point in split.points()]


def write_table(x, y, name="data.csv", **others):
    pd.DataFrame(x).add_prefix("x").assign(y=y, **others).to_csv(name, index=False)


def saved(kind, x, y):
    """The options that read these examples."""
    write_table(x, y)
    np.savez("data.npz", x=x, y=y)
    if kind == "dataset":
        return [f"dataset._target_={write_module(DATASET)}.load"]
    return TABLE if kind == "table" else ARRAYS


def noise(rows, columns=4):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, columns)).round(3), rng.integers(2, size=rows)


def test_noise_that_stands_three_times_is_not_learned(run):
    x, y = noise(200)
    write_table(np.tile(x, (3, 1)), np.tile(y, 3))
    options = [*TABLE, "model=mlp_wide", "model.width=64", "schedule=none", "gde.enabled=false"]
    options += ["epochs=40", "eval_every=40", "optimizer.lr=0.02"]
    assert "400 examples are copies" in run("train", *options, "output_dir=apart")
    run("train", *options, "dataset.allow_copies=true", "output_dir=leaking")
    assert summary("apart")["test_accuracy"] < 66 < 80 < summary("leaking")["test_accuracy"]


@pytest.mark.parametrize("kind", ["table", "arrays", "dataset"])
@pytest.mark.parametrize("options", [[], [VALIDATION], [VALIDATION, "dataset.train_size=60"]])
def test_copies_stay_on_one_side(kind, options):
    x, y = noise(100, columns=1 if kind == "table" else 4)
    data = data_of(*saved(kind, x.repeat(3, 0), y.repeat(3)), *options)
    assert len(data.held_out) >= 10
    assert set(inputs_of(data.train)).isdisjoint(inputs_of(data.held_out))


@given(st.lists(st.integers(1, 6), min_size=8, max_size=40), st.integers(0, 9))
def test_a_split_with_copies_loses_no_example(repeats, seed):
    x, _ = noise(len(repeats))
    np.savez("data.npz", x=x.repeat(repeats, 0), y=np.arange(len(x)).repeat(repeats) % 2)
    run_data.forget_data()
    data = run_data.load_data(run_data.DatasetConfig("arrays", path="data.npz", split_seed=seed))
    train, test = inputs_of(data.train), inputs_of(data.held_out)
    assert sorted(train + test) == sorted(row.tobytes() for row in x.repeat(repeats, 0))
    assert test
    assert set(train).isdisjoint(test)


@pytest.mark.parametrize("columns", ["three bits", "nine bits", "redundant", "mostly zero"])
def test_honest_repeats_are_split_like_any_rows(columns):
    rng = np.random.default_rng(0)
    x = {
        "three bits": rng.integers(2, size=(900, 3)),
        "nine bits": rng.integers(2, size=(900, 9)),
        "redundant": rng.integers(2, size=(900, 2)).repeat(8, 1),
        "mostly zero": 1 * (rng.random((900, 30)) < 0.03),
    }[columns]
    write_table(x, x[:, 0])
    data = data_of(*TABLE)
    assert (len(data.train), len(data.held_out)) == (630, 270)
    write_table(x[:600], x[:600, 0])
    write_table(x[600:], x[600:, 0], "test.csv")
    assert len(data_of(*TABLE, "dataset.test_path=test.csv").held_out) == 300


@pytest.mark.parametrize("kind", ["table", "arrays", "dataset"])
def test_copies_across_given_splits_are_left_out_or_refused(refused, kind):
    x, y = noise(140)
    options = saved(kind, x[:100], y[:100])
    options = [*options, "dataset.test_path=test.csv"] if kind == "table" else options
    for first in (90, 20):
        write_table(x[first:], y[first:], "test.csv")
        np.savez("data.npz", x_train=x[:100], y_train=y[:100], x_test=x[first:], y_test=y[first:])
        if first == 90:
            data = data_of(*options)
            assert len(data.held_out) == 40
            assert "10 of 50 test examples have a copy" in str(data.notes)
    run_data.forget_data()
    assert "80 of 120 test examples" in refused("train", *options)


def test_test_examples_are_no_copies_of_validation_examples():
    x, y = noise(100)
    parts = {"train": slice(50), "val": slice(45, 70), "test": slice(67, 100)}
    np.savez(
        "data.npz", **{f"{k}_{n}": a[s] for n, s in parts.items() for k, a in (("x", x), ("y", y))}
    )
    assert np.array_equal(data_of(*ARRAYS, VALIDATION).held_out.inputs, x[50:70])
    assert np.array_equal(data_of(*ARRAYS).held_out.inputs, x[70:])


@pytest.mark.parametrize("kind", ["table", "arrays", "dataset"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_windows_of_a_series_ask_for_a_split_and_are_held_out_in_order(refused, kind, task):
    walk = np.random.default_rng(0).normal(size=620).cumsum().round(2)
    x = np.lib.stride_tricks.sliding_window_view(walk, 12)[:600]
    change = walk[20:] - x[:, -1]
    options = saved(kind, x, change if task == "regression" else 1 * (change > 0))
    options = [*options, f"task={task}", "dataset.test_fraction=0.2"]
    assert "dataset.split=ordered" in refused("train", *options)
    # The validation split is a sixth of what the gap of 12 leaves.
    for more, rows in (([], x[480:]), ([VALIDATION], x[390:468])):
        held_out = data_of(*options, "dataset.split=ordered", *more).held_out
        assert np.allclose(held_out.points(), rows)
    assert len(data_of(*options, "dataset.split=random").held_out) == 120


@pytest.mark.parametrize("columns", [1, 2, 10])
def test_rows_sorted_by_their_target_need_no_answer(columns):
    x, _ = noise(200, columns)
    x = x[np.argsort(x[:, 0] > 0, kind="stable")]
    assert len(data_of(*saved("table", x, x[:, 0] > 0)).held_out) == 60
    x = x[np.argsort(x[:, 0])]
    assert len(data_of(*saved("table", x, 2 * x[:, 0]), "task=regression").held_out) == 60


@pytest.mark.parametrize("kind", ["table", "arrays"])
def test_groups_stay_whole(refused, kind):
    centres, labels = noise(40)
    subjects = np.arange(40).repeat(5)
    x = centres[subjects] + 0.01 * noise(200)[0]
    write_table(x, labels[subjects], who=[f"patient {number}" for number in subjects])
    np.savez("data.npz", x=x, y=labels[subjects], who=subjects)
    options = TABLE if kind == "table" else ARRAYS
    assert "dataset.split=group" in refused("train", *options)
    assert "go together" in refused("train", *options, "dataset.group=who")
    for more in ([], [VALIDATION], [VALIDATION, "dataset.train_size=100"]):
        data = data_of(*options, "dataset.split=group", "dataset.group=who", *more)
        train, held_out = (
            {np.linalg.norm(centres - row, axis=1).argmin() for row in split.inputs.numpy()}
            for split in (data.train, data.held_out)
        )
        assert held_out
        assert train.isdisjoint(held_out)


def test_a_datasets_own_argument_named_split_is_left_to_it():
    code = "def load(split): return [([float(n)], n % 2) for n in range(len(split))]"
    options = [f"dataset._target_={write_module(code)}.load", "+dataset.split=trainvaltestextra"]
    data = data_of(*options)
    assert len(data.train) + len(data.held_out) == 17


@pytest.mark.parametrize("reading", ["cached", "streamed", "too large to decode"])
def test_copied_images_stay_on_one_side(monkeypatch, reading):
    write_images("images", 12)
    for path in list(Path("images").glob("*/*.png")):
        if reading == "too large to decode":
            monkeypatch.setattr(folder, "MAX_READ_BYTES", 10_000)
            shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
        else:
            Image.open(path).save(path.with_suffix(".bmp"))
    for more in ([], [VALIDATION]):
        data = data_of(
            *FOLDER, f"dataset.stream={reading != 'cached'}", "dataset.split=random", *more
        )
        assert "24 examples are copies" in str(data.notes)
        train, held_out = (
            {split.plain(n).numpy().tobytes() for n in range(len(split))}
            if reading != "cached"
            else set(inputs_of(split))
            for split in (data.train, data.held_out)
        )
        assert train.isdisjoint(held_out)


def test_a_test_folder_with_copies_of_training_images(refused):
    write_images("images/train")
    shutil.copytree("images/train", "images/test")
    assert "is the training split" in refused("train", *FOLDER)
    shutil.rmtree("images/test")
    write_images("images/test", size=30)
    shutil.copy("images/train/dark/0.png", "images/test/light/again.png")
    data = data_of(*FOLDER)
    assert len(data.held_out) == 16
    assert "1 of 17 test examples" in str(data.notes)


def test_frames_of_videos(refused):
    rng = np.random.default_rng(0)
    for video in range(10):
        frames = Path("images", "ab"[video % 2], f"video{video + 4}")
        frames.mkdir(parents=True)
        scene = rng.integers(200, size=(8, 8, 3), dtype=np.uint8)
        scene[0, 0] = video
        for frame in range(8):
            scene[0, 1] = frame
            Image.fromarray(scene).save(frames / f"{frame}.png")
    assert "dataset.split=group" in refused("train", *FOLDER)
    grouped, ordered = (data_of(*FOLDER, f"dataset.split={how}") for how in ("group", "ordered"))
    train, test = (set(s.inputs[:, 0, 0, 0].tolist()) for s in (grouped.train, grouped.held_out))
    assert (len(train), len(test)) == (8, 2)
    assert set(ordered.held_out.inputs[:, 0, 0, 0].tolist()) == {8, 9}
