"""Windows, twins and repeated passages do not leak, and a user's own split is never replaced."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import prepared, trainer_of, write_images, write_module
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from early_late.config.compose import Composer
from early_late.config.schema import DatasetConfig
from early_late.data import run_data, user_dataset

TABLE = ["dataset=table", "dataset.path=data.csv", "dataset.target=y"]
ARRAYS = ["dataset=arrays", "dataset.path=data.npz"]
TEXT = ["dataset=text", "dataset.path=corpus.txt", "dataset.context=32"]
FOLDER = ["dataset=folder", "dataset.root=images", "dataset.cache=cache", "dataset.image_size=8"]
DATASETS = """
import torch

def windows(length, stride):
    ids = torch.randperm(1500)
    return [(w[:-1], w[1:]) for w in ids.unfold(0, length + 1, stride)]

class Jittered:
    def __len__(self):
        return 100
    def __getitem__(self, index):
        return torch.randn(4) + index, index % 2

def by_turns():
    return [(torch.randn(4), index % 10) for index in range(2000)]
"""


def data_of(*options):
    run_data.forget_data()
    return run_data.data_of(Composer(list(options)).config())


def arrays_in(**keys):
    """Without composing a config, for the tests that try many examples."""
    run_data.forget_data()
    return run_data.load_data(DatasetConfig("arrays", path="data.npz", **keys))


def write_table(x, y, name="data.csv", **others):
    pd.DataFrame(x).add_prefix("x").assign(y=y, **others).to_csv(name, index=False)


def letters(count, seed):
    return np.random.default_rng(seed).integers(97, 123, count, dtype=np.uint8).tobytes()


@pytest.mark.parametrize(("length", "stride"), [(32, 1), (32, 8), (16, 8), (4, 1), (16, 17)])
@pytest.mark.parametrize("split", ["test", "validation"])
def test_no_token_of_a_held_out_window_is_trained_on(length, stride, split):
    data = data_of(
        f"dataset._target_={write_module(DATASETS)}.windows",
        f"+dataset.length={length}",
        f"+dataset.stride={stride}",
        f"dataset.evaluate_on={split}",
    )
    train, held_out = (set(targets.flatten().tolist()) for targets in data.targets)
    assert len(train) > 900 and len(held_out) > 150
    assert train.isdisjoint(held_out)


@given(length=st.integers(4, 40), stride=st.integers(1, 2))
def test_an_ordered_split_leaves_a_gap_between_windows(length, stride):
    series = np.random.default_rng(0).permutation(900) + 0.5
    x = np.lib.stride_tricks.sliding_window_view(series, length)[::stride]
    np.savez("data.npz", x=x, y=np.arange(len(x)) % 2)
    data = arrays_in(split="ordered")
    assert set(data.train.points().flat).isdisjoint(data.held_out.points().flat)
    assert len(x) - len(data.train) - len(data.held_out) <= length


def test_a_dataset_that_cannot_be_inspected_asks_how_to_split(refused, monkeypatch):
    module = write_module(DATASETS)
    jittered = f"dataset._target_={module}.Jittered"
    assert "has random transforms" in refused("train", jittered)
    assert len(data_of(jittered, "dataset.split=random").held_out) == 20
    monkeypatch.setattr(user_dataset, "MAX_READ_BYTES", 5000)
    assert "is too large" in refused("train", f"dataset._target_={module}.by_turns")


@pytest.mark.parametrize("limit", [2500, 5000, 10_000, 25_000])
def test_a_sample_finds_classes_that_take_turns(monkeypatch, limit):
    monkeypatch.setattr(user_dataset, "MAX_READ_BYTES", limit)
    monkeypatch.setattr(user_dataset, "MAX_KEPT_BYTES", 0)
    data = data_of(f"dataset._target_={write_module(DATASETS)}.by_turns", "dataset.split=random")
    assert len(data.train.classes) == 10


@pytest.mark.parametrize("rows_each", [2, 6, 20])
def test_shuffled_subjects_ask_how_to_split(refused, rows_each):
    rng = np.random.default_rng(0)
    subjects = rng.permutation(np.arange(80).repeat(rows_each))
    x = rng.normal(size=(80, 6))[subjects] + 0.02 * rng.normal(size=(len(subjects), 6))
    write_table(x, subjects % 2, who=subjects)
    assert "near twin" in refused("train", *TABLE, "dataset.exclude=[who]")
    data = data_of(*TABLE, "dataset.split=group", "dataset.group=who")
    assert len(set(data.units)) * rows_each == len(data.held_out)


def test_a_photo_in_two_formats_asks_how_to_split(refused):
    rng = np.random.default_rng(0)
    for photo in range(40):
        folder = Path("images", "ab"[photo % 2])
        folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((64, 64))
        for suffix in ("png", "jpg"):
            image.save(folder / f"{rng.integers(10**9)}.{suffix}")
    for stream in ("false", "true"):
        assert "near twin" in refused("train", *FOLDER, f"dataset.stream={stream}")


@given(columns=st.integers(1, 30), rows=st.integers(60, 600), seed=st.integers(0, 99))
def test_independent_rows_raise_no_alarm(columns, rows, seed):
    rng = np.random.default_rng(seed)
    np.savez("data.npz", x=rng.normal(size=(rows, columns + 1)), y=rng.integers(2, size=rows))
    data = arrays_in()
    assert len(data.train) + len(data.held_out) == rows


def test_the_training_file_is_no_test_file(refused):
    rng = np.random.default_rng(0)
    x, other, y = rng.integers(2, size=(2, 2000, 4))[[0, 1, 0]]
    write_table(x, y[:, 0])
    write_table(x[::-1], y[::-1, 0], "reversed.csv")
    write_table(other, other[:, 0], "other.csv")
    for name in ("data.csv", "reversed.csv"):
        assert "is the training split" in refused("train", *TABLE, f"dataset.test_path={name}")
    assert len(data_of(*TABLE, "dataset.test_path=other.csv").held_out) == 2000


@given(source=st.integers(0, 15_000), length=st.integers(200, 900), place=st.integers(0, 900))
def test_held_out_text_that_repeats_training_text_is_left_out(source, length, place):
    text = bytearray(letters(20_000, seed=0))
    passage = text[source : source + length].upper()
    text[source : source + length] = text[18_100 + place : 18_100 + place + length] = passage
    Path("corpus.txt").write_bytes(text)
    run_data.forget_data()
    data = run_data.load_data(DatasetConfig("text", path="corpus.txt", test_fraction=0.1))
    assert data.targets[1].min() >= ord("a")
    assert data.targets[1].numel() > 2000 - length - 400
    assert "repeat a passage" in str(data.notes)


@pytest.mark.parametrize("name", ["train.bin", "docs.jsonl", "reviews.csv"])
def test_records_are_not_read_as_text(refused, name):
    Path(name).write_bytes(letters(20_000, seed=0))
    assert "Dataset of your own" in refused("train", "dataset=text", f"dataset.path={name}")


def test_text_picks_a_language_model_unless_one_is_named():
    Path("corpus.txt").write_bytes(letters(20_000, seed=0))
    assert prepared(*TEXT).config.model == prepared(*TEXT, "model=gpt_micro").config.model


@pytest.mark.parametrize("place", ["val", "val/images"])
def test_a_flat_validation_folder_is_not_replaced(refused, place):
    write_images("images/train")
    torch.save(trainer_of(prepared(*FOLDER)).model.state_dict(), "weights.pth")
    shutil.copytree("images/train/dark", f"images/{place}")
    run_data.forget_data()
    for command in (["train"], ["evaluate", "weights.pth"]):
        assert "not sorted by class" in refused(*command, *FOLDER)


def test_float_images_may_have_their_channels_last():
    x = np.random.default_rng(0).random((40, 8, 6, 3))
    np.savez("data.npz", x=x, y=np.arange(40) % 2)
    last = data_of(*ARRAYS)
    np.savez("data.npz", x=x.transpose(0, 3, 1, 2), y=np.arange(40) % 2)
    assert last.train.shape == (3, 8, 6)
    assert last.train.fingerprint() == data_of(*ARRAYS).train.fingerprint()


def test_the_hour_of_day_is_a_feature():
    rng = np.random.default_rng(0)
    write_table(rng.normal(size=(240, 2)), rng.integers(2, size=240), hour=[*range(24)] * 10)
    assert data_of(*TABLE).train.shape == (3,)


def test_a_diagnosis_counts_groups_and_not_rows(run):
    rng = np.random.default_rng(0)
    write_table(rng.normal(size=(1200, 3)), rng.integers(2, size=1200), who=np.arange(1200) // 30)
    printed = run("diagnose", *TABLE, "dataset.split=group", "dataset.group=who", code=1)
    assert "groups that are independent" in printed
