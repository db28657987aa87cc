"""Folders that version 0.2.0 wrote open in every command."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import PENGUINS, summary

from early_late import diagnose, load_results, load_run

# Each run, and where its data is now.
MOVED = {
    "table": ["dataset.path=data.csv"],
    "folder": ["dataset.root=images"],
    "streamed": ["dataset.root=images"],
    "text": ["dataset.path=text.txt"],
    "arrays": ["dataset.path=arrays.npz"],
    "dataset": [],
}


@pytest.fixture(autouse=True)
def folders(unpack_release):
    unpack_release(2)


@pytest.mark.parametrize("name", MOVED)
def test_a_run_evaluates_as_it_was_recorded(run, name):
    assert f"{summary(name)['test_loss']:.4f}" in run("evaluate", name, *MOVED[name])
    assert load_results(name)["test_loss"].item() == summary(name)["test_loss"]


@pytest.mark.parametrize(
    ("name", "inputs", "shape"),
    [
        ("table", "data.csv", (130, 3)),
        ("folder", ["images/dark/0.png"], (1, 2)),
        ("text", "the cat", (1, 7, 256)),
        ("arrays", np.zeros((5, 4)), (5,)),
        ("dataset", np.zeros((5, 6)), (5, 2)),
    ],
)
def test_a_run_predicts(name, inputs, shape):
    assert load_run(name).predict(inputs).shape == shape


def test_other_data_is_noticed(refused):
    Path("data.csv").write_text(Path("data.csv").read_text().replace("1.", "2."))
    assert "the data" in refused("evaluate", "table", *MOVED["table"])


@pytest.mark.parametrize("name", ["sweep", "diagnosis", "own_diagnosis"])
def test_a_study_reports_what_it_did_then(run, name):
    before = pd.read_csv(f"{name}/results.csv")
    assert f"Report: {name}/report.html" in run("report", name)
    pd.testing.assert_frame_equal(pd.read_csv(f"{name}/results.csv"), before)


def test_a_studys_run_prunes(run):
    folder = min(Path().glob("sweep/runs/*early*"))
    run("prune", folder, "draws=2", "output_dir=pruned")
    whole = pd.read_csv("pruned/prune.csv").query("units == 8 and method == 'magnitude'")
    assert whole["accuracy"].item() == pytest.approx(summary(folder)["test_accuracy"])


@pytest.mark.parametrize("name", ["interrupted", "interrupted_own_code"])
def test_an_interrupted_run_resumes_from_its_own_folder_if_asked(run, refused, name):
    command = ["train", "--config-dir", name, f"output_dir={name}"]
    assert "only in code" in refused(*command)
    assert "Resuming at step 11" in run(*command, "ignore_code_changes=true")
    pd.testing.assert_frame_equal(
        pd.read_csv(f"{name}/epochs.csv"), pd.read_csv(f"uninterrupted/{name}.csv"), rtol=1e-4
    )
    run("evaluate", name)


@pytest.mark.usefixtures("no_launcher")
def test_a_sweep_takes_more_seeds_if_asked(run):
    study = ["study.values=[1]", "study.references=[none]", "study.seeds=3", "output_dir=sweep"]
    assert "2 runs to train" in run("sweep", *PENGUINS, *study, "ignore_code_changes=true")
    assert pd.read_csv("sweep/results.csv").groupby("schedule").size().tolist() == [3, 3]
    assert "early-late's own code" in Path("sweep/table.md").read_text()


@pytest.mark.parametrize("resume", [False, True])
def test_an_own_loops_scores_are_kept_and_trained_again(resume):
    before = json.loads(Path("own_diagnosis/verdict.json").read_text())
    scores = {path.name for path in Path("own_diagnosis/trials").rglob("*.npy")}
    options = {"higher_is_better": True, "lr_factors": [], "max_runs": 16, "resume": resume}
    train = runpy.run_path("own_loop.py")["train"]
    assert diagnose(train, output_dir="own_diagnosis", **options).text == before["text"]
    assert {path.name for path in Path("own_diagnosis/earlier_reports").rglob("*.npy")} == scores
