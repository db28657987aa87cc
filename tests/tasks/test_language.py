"""Text, token ids, and the causal transformer."""

import math
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import first_batch, prepared, summary, trainer_of, write_module
from hypothesis import given
from hypothesis import strategies as st

from early_late import load_run
from early_late.config.schema import DatasetConfig
from early_late.data import run_data, text
from early_late.models.gpt import GPT

TEXT = ["dataset=text", "dataset.path=corpus", "dataset.context=8", "model=gpt_micro"]
TEXT += ["model.width=16", "model.depth=1", "gde.points=2", "gde.batches=2"]
TEXT += ["dataset.allow_copies=true"]  # these texts are patterns


@given(st.lists(st.integers(0, 400), min_size=1, max_size=4), st.integers(1, 9), st.booleans())
def test_no_window_crosses_a_split_or_a_file(tmp_path_factory, sizes, context, mapped):
    folder = tmp_path_factory.mktemp("text")
    for number, size in enumerate([1000, *sizes]):
        # A byte says which file it is in, and which split it belongs to.
        held = int(size * 0.2)
        parts = np.repeat([0, 1, 2], [size - 2 * held, held, held])
        (folder / f"{number}.txt").write_bytes((3 + 3 * number + parts).astype(np.uint8).tobytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "MAP_FROM_BYTES", 150 if mapped else 10**6)
        config = DatasetConfig("text", path=str(folder), context=context, evaluate_on="validation")
        source = text.load(config, "")
    for part, split in enumerate((source.train, source.validation, source.test)):
        windows = split._windows(split.starts)
        assert len(windows) > 0
        assert (windows == windows[:, :1]).all()
        assert (windows % 3 == part).all()
    assert any(isinstance(a, np.memmap) for a in source.train.arrays) == mapped


@pytest.mark.parametrize("masked", [False, True])
def test_the_model_is_causal(masked):
    torch.manual_seed(0)
    model, ids = GPT(20, 8, 16, 2, 2), torch.randint(20, (3, 8))
    mask = torch.ones_like(ids) if masked else None
    for position in range(1, 8):
        changed = ids.clone()
        changed[:, position] = (ids[:, position] + 1) % 20
        same = torch.isclose(model(ids, mask), model(changed, mask)).all(2).all(0)
        assert same.tolist() == [True] * position + [False] * (8 - position)


def test_random_text_cannot_be_predicted_and_a_pattern_can(run):
    letters = np.random.default_rng(0).integers(97, 101, 40_000, dtype=np.uint8)
    for name, content in (("random", letters.tobytes()), ("pattern", b"abcd" * 10_000)):
        Path("corpus").write_bytes(content)
        run_data.forget_data()
        options = [*TEXT, "epochs=1", "optimizer.lr=0.02", f"output_dir={name}"]
        assert "unigram" in run("train", *options)
        # The unigram's score is near the entropy of four letters.
        assert summary(name)["trivial"]["test_loss"] == pytest.approx(math.log(4), abs=0.01)
    assert math.log(4) - 0.005 < summary("random")["test_loss"] < math.log(4) + 0.05
    assert summary("pattern")["test_loss"] < 0.1
    assert pd.read_csv("pattern/epochs.csv")["epoch"].round(1).tolist() == [0.2, 0.5, 0.8, 1]
    Path("corpus").unlink()
    assert chr(load_run("pattern").predict("bc")[0, -1].argmax()) == "d"


def test_the_shipped_text():
    run = prepared("experiment=language")
    data = trainer_of(run).loader.data
    assert (run.epochs, run.total_steps) == (1, 1780)
    books = [path.read_bytes() for path in sorted(text.path_of("package:austen").iterdir())]
    [(inputs, targets)] = first_batch(trainer_of(run).loader)
    for x, y in zip(inputs.tolist(), targets.tolist(), strict=True):
        assert any(bytes([x[0], *y]) in book[: len(book) * 9 // 10 + 1] for book in books)
    counts = np.array(list(Counter(b"".join(books)).values()))
    entropy = -(counts / counts.sum() * np.log(counts / counts.sum())).sum()
    assert run.trivial["test_loss"] == pytest.approx(entropy, abs=0.03)
    assert data.facts["vocab_size"] == 256


TOKENS = """
import torch

def load(length=0, side="right"):
    items = []
    for size in torch.randint(2, 9, (40,)).tolist():
        ids, padding = torch.randint(1, 12, (size,)).tolist(), [0] * max(0, length - size)
        mask = [1] * size + padding if side == "right" else padding + [1] * size
        ids = ids + padding if side == "right" else padding + ids
        items.append({"input_ids": ids, "attention_mask": mask, "labels": ids})
    return items
"""
GPT2 = [
    "model._target_=transformers.GPT2LMHeadModel",
    "+model.config._target_=transformers.GPT2Config",
]
GPT2 += [f"+model.config.{o}" for o in ("vocab_size=12", "n_embd=8", "n_layer=1", "n_head=2")]


def test_a_transformers_model_ignores_padding_in_the_loss_and_in_gde(run):
    options = [f"dataset._target_={write_module(TOKENS)}.load", *GPT2, "schedule=none", "epochs=2"]
    options += ["batch_size=8", "gde.points=2", "gde.batches=2", "optimizer=sgd"]
    variants = {"ragged": [], "padded": ["+dataset.length=20"], "pieces": ["accumulation_steps=3"]}
    variants["left"] = ["+dataset.length=20", "+dataset.side=left"]
    for name, extra in variants.items():
        run("train", *options, *extra, f"output_dir={name}")
        for file in ("epochs.csv", "gradients.csv"):
            tables = [pd.read_csv(f"{folder}/{file}") for folder in ("ragged", name)]
            pd.testing.assert_frame_equal(*tables, rtol=1e-3)

    # The test loss again, from the model's own loss on one sequence at a time.
    held_out = trainer_of(prepared(*options)).loader.data.held_out
    model, total, tokens = load_run("ragged").model, 0.0, 0
    for index in held_out.indices:
        ids = torch.tensor([held_out.dataset[index]["input_ids"]])
        total += model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        tokens += ids.shape[1] - 1
    assert summary("ragged")["test_loss"] == pytest.approx(total / tokens, rel=1e-4)


def test_a_model_that_sees_later_tokens_is_refused(refused):
    bert = [option.replace("GPT2LMHeadModel", "BertForMaskedLM") for option in GPT2[:1]]
    bert += ["+model.config._target_=transformers.BertConfig", "+model.config.vocab_size=12"]
    bert += ["+model.config.hidden_size=12", "+model.config.num_hidden_layers=1"]
    assert "causal" in refused("train", f"dataset._target_={write_module(TOKENS)}.load", *bert)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["dataset.context=5000"], "too short"),
        (["model=mlp"], "int64"),
        (["dataset.path=nowhere"], "does not exist"),
        (["task=regression"], "task=language"),
        (["augment.mixup=1"], "augment.mixup"),
        (["task.metric=mae"], "loss, accuracy"),
    ],
)
def test_bad_settings_for_text_are_refused(refused, options, message):
    Path("corpus").write_text(" ".join(map(str, range(2000))))
    assert message in refused("train", *TEXT[:4], *options)


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ("{'input_ids': s[:4], 'labels': s[:4]}", [2, 2, 4, -100]),
        ("{'input_ids': s[:4], 'labels': s[1:]}", [2, 2, 4, 5]),
        ("{'input_ids': s[:4], 'targets': s[1:]}", [2, 2, 4, 5]),
        ("(s[:4], s[1:])", [2, 2, 4, 5]),
        # The one answer of the first item repeats its input by chance.
        ("(s[:4], [-1, 2 + n, -1, -1])", [-100, 2, -100, -100]),
    ],
)
def test_targets_are_the_next_tokens_however_the_items_give_them(item, expected):
    code = f"s = [1, 2, 2, 4, 5]\ndef load(): return [{item} for n in range(20)]"
    split = trainer_of(
        prepared(f"dataset._target_={write_module(code)}.load", "model=gpt_micro")
    ).loader.data.train
    assert split.reading.targets[0].tolist() == expected


def test_a_folder_of_short_or_binary_files(refused):
    Path("corpus").mkdir()
    Path("corpus/long.txt").write_text("word " * 200)
    Path("corpus/picture.gif").write_bytes(b"GIF89a\0\1" * 900)
    assert "Skipped 1 files" in prepared(*TEXT).notes[0]
    for number in range(50):
        Path(f"corpus/{number}.txt").write_text("word " * 10)
    run_data.forget_data()
    assert "join small files" in refused("train", *TEXT)
