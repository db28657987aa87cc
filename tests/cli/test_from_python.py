"""early_late.train and early_late.sweep, in a program and in a notebook."""

import logging
from importlib.metadata import version
from pathlib import Path

import hydra
import matplotlib
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
from helpers import PENGUINS, ROOT, summary
from scipy import stats

import early_late
from early_late.data.datasets import FILES


def test_train_gives_the_commands_run(run):
    trained = early_late.train(*PENGUINS, "output_dir=python")
    run("train", *PENGUINS, "output_dir=command")
    assert trained.epochs["test_loss"].iloc[-1] == pytest.approx(summary("command")["test_loss"])
    assert early_late.__version__ == version("early-late")


def test_a_second_call_sees_a_changed_file():
    table = pd.read_csv(FILES / "penguins.csv")
    losses = []
    for rows in (table, table[::2]):
        rows.to_csv("birds.csv", index=False)
        losses.append(early_late.train(*PENGUINS, "dataset.path=birds.csv").epochs["test_loss"][0])
    assert losses[0] != losses[1]


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (early_late.train, ["epoch=3"], "Did you mean epochs"),
        (early_late.train, [*PENGUINS, "optimizer=sgd", "optimizer.lr=1e30"], "diverged"),
        (early_late.sweep, ["dry_run=true"], "give no result"),
        (early_late.sweep, ["++dry_run=1"], "give no result"),
        (early_late.sweep, [lambda trial: 0], "higher_is_better"),
        (early_late.sweep, ["study=rate", lambda trial: 0], "higher_is_better"),
        (early_late.sweep, [{"study": "rate"}], "key=value"),
    ],
)
def test_errors_are_raised(call, arguments, message):
    with pytest.raises(ValueError, match=message):
        call(*arguments)


def test_the_study_of_a_function_has_its_paired_differences_and_leaves_no_trace(caplog):
    def train(trial):
        noise = np.random.default_rng([trial.seed, round(100 * trial.cutoff_share)]).normal(0, 0.01)
        return trial.seed + trial.rate - trial.cutoff_share + noise

    before = dict(matplotlib.rcParams)
    caplog.set_level(logging.INFO)
    with hydra.initialize_config_dir(str(Path.cwd())):  # the user's own Hydra
        study = early_late.sweep(
            train, "study.seeds=3", "study.shares=[0.1,0.5]", higher_is_better=False
        )
    assert dict(matplotlib.rcParams) == before and not caplog.records

    rows = study.results.fillna(0).set_index(["schedule", "schedule.cutoff_share"])["test_score"]
    test = stats.ttest_rel(rows["early", 0.5].to_numpy(), rows["none", 0].to_numpy())
    best = study.table.set_index("arm").loc["early, cutoff 50%"]
    assert (best["low"], best["high"]) == pytest.approx(test.confidence_interval())
    assert "beats no dropout in held-out score (lower is better): early (cutoff 50%)" in repr(study)
    assert (study.path / "cutoff.png").exists()


def test_the_example_notebook_runs_and_shows_its_figures(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # the tests already run side by side
    notebook = nbformat.read(ROOT / "docs/example.ipynb", as_version=4)
    nbclient.NotebookClient(notebook).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [
        output["data"]["text/html"] for output in outputs if "text/html" in output.get("data", {})
    ]
    assert len([page for page in pages if "<img" in page and "<table" in page]) == 2
