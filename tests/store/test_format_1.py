"""Folders that version 0.1.0 wrote open in every command."""

import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import PENGUINS, summary, write_images
from PIL import Image

from early_late.config.schema import DatasetConfig
from early_late.data.run_data import EarlierSplit, load_data
from early_late.fast import kernels
from early_late.store.migrations import first_release_data

IGNORE = "ignore_code_changes=true"


@pytest.fixture(autouse=True)
def folders(unpack_release):
    unpack_release(1)


@pytest.mark.parametrize("name", ["sweep", "diagnosis"])
def test_a_study_reports_what_it_did_then(run, name):
    before = pd.read_csv(f"{name}/results.csv")
    run("report", name)
    [report] = Path("outputs").iterdir()  # that release left no proof of which files it wrote
    pd.testing.assert_frame_equal(pd.read_csv(report / "results.csv"), before)
    has_verdict = "The regime is unclear" in (report / "report.html").read_text()
    assert has_verdict == (name == "diagnosis")


@pytest.mark.parametrize("pattern", ["sweep/runs/*early*", "diagnosis/tuning/*late*"])
def test_a_studys_run_evaluates_and_prunes(run, pattern):
    folder = min(Path().glob(pattern))
    assert f"{summary(folder)['test_loss']:.4f}" in run("evaluate", folder)
    run("prune", folder, "draws=2", "output_dir=pruned")
    whole = pd.read_csv("pruned/prune.csv").query("units == 8 and method == 'magnitude'")
    assert whole["accuracy"].item() == pytest.approx(summary(folder)["test_accuracy"])


def test_a_timm_run_opens(run, refused):
    assert f"{summary('timm')['test_loss']:.4f}" in run("evaluate", "timm")
    assert "11.93" in run("report", "timm")
    assert "no hidden linear layer" in refused("prune", "timm")


@pytest.mark.parametrize("name", ["interrupted", "interrupted_own_model"])
def test_an_interrupted_run_resumes_from_its_own_folder(run, name, monkeypatch):
    # That release drew torch's own masks for a stock layer.
    monkeypatch.setattr(kernels, "dropout", kernels.torch_dropout)
    assert "interrupted" in run("report", name)
    command = ["train", "--config-dir", name, f"output_dir={name}", IGNORE]
    assert "Resuming at step 11" in run(*command)
    pd.testing.assert_frame_equal(
        pd.read_csv(f"{name}/epochs.csv"), pd.read_csv(f"uninterrupted/{name}.csv"), rtol=1e-4
    )
    [earlier] = summary(name)["earlier_versions"]
    assert (earlier["until_step"], earlier["versions"]["early-late"]) == (11, "0.1.0")
    assert summary(name)["versions"]["early-late"] == version("early-late") != "0.1.0"
    assert "done already" in run(*command)
    run("evaluate", name)
    run("prune", name, "draws=2")


def test_the_same_command_carries_on_if_asked_and_no_other_does(run, refused):
    command = ["train", *PENGUINS, "schedule=early", "schedule.cutoff_epoch=2", IGNORE]
    assert "optimizer.lr" in refused(*command, "optimizer.lr=0.1", "output_dir=interrupted")
    assert "precision" in refused(*command, "precision=bf16", "output_dir=interrupted")
    Path("outputs").mkdir()
    Path("interrupted").rename("outputs/mlp-table-early-p0.1-cut2-seed0-0123456789")
    assert "Resuming at step 11" in run(*command)


def test_a_finished_run_is_not_passed_off_as_todays(refused):
    assert "early-late's own code" in refused("train", "--config-dir", "timm", "output_dir=timm")


def write_data_that_is_now_read_otherwise():
    rows = [
        f"{1.7e9 + n:.0f},{'Aa' if n % 2 else 'aa'},{['p', 'Q', 'NA'][n % 3]}"
        for n in range(0, 700, 7)
    ]
    Path("data.csv").write_text("\n".join(["time,gene,y", *rows, *rows]))
    write_images("images", suffix=".bmp")
    shutil.copytree("images/dark", "images/dark/again")
    Image.fromarray(np.arange(16, dtype=np.float32).reshape(4, 4) / 4).save("wide.tiff")
    shutil.copytree("images", "with_floats")
    shutil.copy("wide.tiff", "with_floats/light")


@pytest.mark.parametrize(
    ("name", "keys", "fingerprint"),
    [
        ("table", {"path": "data.csv", "target": "y"}, "ed7b5d75e197d8fd"),
        (
            "table",
            {"path": "data.csv", "target": "y", "evaluate_on": "validation"},
            "8a882342aa22613b",
        ),
        ("folder", {"root": "with_floats"}, "343f94fd1e5315c2"),
        ("folder", {"root": "images", "stream": True}, "db4cd8b80765127e"),
    ],
)
def test_data_has_the_fingerprint_that_the_first_release_gave_it(name, keys, fingerprint):
    write_data_that_is_now_read_otherwise()
    config = DatasetConfig(name, cache="cache", **keys)
    assert (
        load_data(config, earlier=EarlierSplit(read=first_release_data.load)).fingerprint
        == fingerprint
    )


def test_only_a_run_in_its_own_folder_keeps_the_old_reading(run):
    command = ["train", "--config-dir", "interrupted", IGNORE]
    assert "as by version 0.1.0" in run(*command, "output_dir=interrupted")
    assert "as by version 0.1.0" not in run(*command, "output_dir=new")
