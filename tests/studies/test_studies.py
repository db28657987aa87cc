"""Sweeps, multiruns and diagnoses, through the real launchers."""

import json
import re
import shlex
import uuid
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import PENGUINS, TINY, assert_same_run, plan_of, summary, write_module
from scipy import stats

from early_late.config import packaged_options
from early_late.config.compose import Composer
from early_late.launch.launcher import choose_launcher
from early_late.launch.speed import group_runs

SMALL = [*TINY, "model.depth=2"]


def test_the_default_sweep_has_the_papers_cutoffs_in_ten_stacks():
    arms = plan_of().arms
    assert [arm.run.config.schedule.name for arm in arms] == ["none", "standard"] + ["early"] * 8
    assert [arm.run.config.schedule.cutoff_epoch for arm in arms[2:]] == [
        0.04,
        0.1,
        0.4,
        1,
        2,
        3,
        6,
        9,
    ]
    runs = [arm.run.with_seed(seed, probe=seed == 0) for arm in arms for seed in range(10)]
    assert [len(stack) for stack in group_runs(runs, workers=2)] == [10] * 10
    assert len(group_runs(runs, workers=50)) == 50


def test_a_short_run_merges_cutoffs():
    assert [arm.run.cutoff_step for arm in plan_of(*TINY).arms[2:]] == [2, 4, 6, 12, 18]


@pytest.mark.parametrize("study", packaged_options("study"))
def test_every_study_compares_something_with_no_dropout(study):
    plan = plan_of(f"study={study}", "dataset.train_size=2000", "epochs=2")
    schedules = {arm.run.config.schedule.name for arm in plan.stand_ins}
    assert "none" in schedules
    assert len(schedules) == {"strategy": 6, "cutoff": 3, "late": 3, "kind": 3}.get(study, 2)
    for arms in plan.candidates:
        assert {arm.validation_run.config.dataset.evaluate_on for arm in arms} == {"validation"}
    if study == "batch_size":
        assert {arm.run.config.optimizer.lr / arm.run.batch_size for arm in plan.arms} == {
            4e-3 / 256
        }
    if study == "grid":
        assert len({(a.run.cutoff_step, a.run.config.dropout.rate) for a in plan.arms[1:]}) == 3 * 4
    if study == "kind":
        assert len(plan.arms) == 7


def test_a_study_may_vary_an_option_that_the_config_does_not_list():
    plan = plan_of(
        *TINY,
        "model._target_=early_late.models.small.MLP",
        "study.key=model.width",
        "study.values=[8,16]",
    )
    assert {arm.run.config.model["width"] for arm in plan.arms} == {8, 16}


def test_two_keys_are_crossed_and_the_baseline_follows_only_the_one_that_changes_it():
    options = ["study=rate", "study.values=[0.1,0.2]", "study.second_key=optimizer.lr"]
    arms = plan_of(*PENGUINS, *options, "study.second_values=[1,2]").arms
    assert [(a.run.identity.get("dropout.rate"), a.run.peak_lr) for a in arms] == [
        (rate, lr) for rate in (None, 0.1, 0.2) for lr in (1, 2)
    ]


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("study.second_values=[]", "needs its values"),
        ("study.second_key=null", "needs a study.second_key"),
        ("study.second_key=schedule.cutoff_epoch", "another key"),
        ("study.second_key=seed", "study.seeds"),
    ],
)
def test_a_second_key_that_cannot_work_is_refused(refused, option, words):
    assert words in refused("sweep", "study=grid", *PENGUINS, option)


@pytest.mark.parametrize(
    ("recipe", "size"),
    [
        (PENGUINS, "all"),
        ([*PENGUINS, "gde.reference_size=64"], 64),
        (["experiment=resnet_gde"], 6144),
    ],
)
def test_the_gradient_study_takes_the_whole_set_unless_told_otherwise(recipe, size):
    arms = plan_of("study=gradients", *recipe).arms
    assert {(a.run.config.gde.reference_size, a.run.config.gde.cosine) for a in arms} == {
        (size, True)
    }


def test_a_dry_run_lists_the_runs_and_writes_nothing(run):
    printed = run("sweep", *SMALL, "study.seeds=2", "study.values=[1,2]", "dry_run=true")
    assert printed.count("/runs/") == 8
    assert "8 runs to train, in roughly" in printed
    assert not Path("outputs").exists()


def test_a_sweep_and_its_extension(run, refused):
    sweep = ["sweep", *SMALL, "output_dir=my sweep é"]
    run(*sweep, "study.seeds=2", "study.values=[1]", "hydra.launcher.n_jobs=1")
    printed = run(*sweep, "study.seeds=3", "study.values=[1,2]")
    assert "6 runs to train, 6 already done" in printed
    folder = Path("my sweep é")
    table = pd.read_csv(folder / "results.csv")
    early, none = (
        table.query(q)["test_accuracy"] for q in ("cutoff_epoch == 2", "schedule == 'none'")
    )
    low, high = stats.ttest_rel(early.to_numpy(), none.to_numpy()).confidence_interval()
    assert f"[{low:+.2f}, {high:+.2f}]" in printed
    assert (folder / "cutoff.pdf").read_bytes().startswith(b"%PDF")
    probed = [
        len(pd.read_csv(folder / "runs" / name / "gradients.csv")) > 0 for name in table["run"]
    ]
    assert probed == (table["seed"] == 0).tolist()

    assert "optimizer" not in torch.load(folder / "runs" / table["run"][0] / "checkpoint.pt")

    run("train", *SMALL, "schedule.cutoff_epoch=2", "output_dir=solo")
    assert_same_run("solo", folder / "runs" / table.query("cutoff_epoch == 2")["run"].iloc[0])
    assert "dropout.rate" in refused(*sweep, "dropout.rate=0.3", "study.values=[1]")


@pytest.mark.usefixtures("no_launcher")
def test_a_study_grows_and_its_runs_serve_another_metric(run):
    sweep = ["sweep", *PENGUINS, "study.seeds=2", "study.references=[early]", "output_dir=out"]
    first = run(*sweep, "study.values=[1]", "schedule.cutoff_epoch=2")
    assert "in roughly" in first and "Δ from early, cutoff 2" in first
    grown = run(*sweep, "study.values=[0.5]", "schedule.cutoff_epoch=2", "task.metric=loss")
    assert "Training: 2 runs to train" in grown
    table = pd.read_csv("out/results.csv").pivot(index="seed", columns="cutoff_epoch")["test_loss"]
    assert list(table.columns) == [0.5, 1, 2]
    lowest = min(stats.ttest_rel(table[cutoff], table[2]).pvalue for cutoff in (0.5, 1))
    assert f" {min(1, 2 * lowest):.3f} " in grown  # one correction for the arms of both commands


@pytest.mark.usefixtures("no_launcher")
def test_diagnose_tries_the_users_schedule_and_reuses_runs_for_another_metric(run):
    name = write_module("def pulse(step, rate, period):\n    return rate * (step % period == 0)")
    own = [f"schedule._target_={name}.pulse", "schedule.period=2"]
    options = [*PENGUINS, *own, "diagnose.lr_factors=[]", "diagnose.max_runs=12", "output_dir=out"]
    options += ["dropout.rate=0.8", "optimizer.lr=0.03", "dataset.test_fraction=0.3"]
    printed = run("diagnose", *options)
    verdict = json.loads(Path("out/verdict.json").read_text())
    assert verdict["tested"]["schedule"] == "pulse" and "GDE at" not in printed
    run(*shlex.split(verdict["command"])[1:], "dry_run=true")

    again = run("diagnose", *options, "task.metric=loss")
    assert "Finding the regime: 0 runs to train" in again
    arms = json.loads(Path("out/verdict.json").read_text())["arms"]
    [folder] = Path("out/tuning").glob("*-none-seed0-*")
    assert arms[0]["scores"]["0"] == pytest.approx(summary(folder)["test_loss"])


@pytest.mark.usefixtures("no_launcher")
def test_tuning_picks_on_validation_data_and_never_a_rate_that_diverged(run):
    options = ["study=lr", "optimizer=sgd", "study.values=[1e-6,0.1,1e20]", "study.seeds=2"]
    printed = run("sweep", *SMALL, *options, "study.tune_seeds=1", "output_dir=out")
    picks = json.loads(Path("out/sweep.json").read_text())["picks"]
    assert [pick["value"] for pick in picks] == [0.1, 0.1]
    assert {summary(folder)["evaluate_on"] for folder in Path("out/tuning").glob("mlp*")} == {
        "validation"
    }
    assert (pd.read_csv("out/results.csv")["status"] == "diverged").sum() == 4
    assert "Diverged" in printed
    assert "With optimizer.lr tuned on validation data, for no dropout too" in printed
    assert "not tuned" not in printed


@pytest.mark.usefixtures("no_launcher")
def test_a_users_own_study_and_the_gradient_table(run):
    Path("conf/study").mkdir(parents=True)
    Path("conf/study/width.yaml").write_text(
        "key: model.width\nvalues: [16, 32]\nprobe_points: 4\nseeds: 2"
    )
    printed = run("sweep", "--config-dir", "conf", "study=width", *TINY[:3], "output_dir=out")
    assert "early, model.width 16, masks off" in printed
    assert len(pd.read_csv("out/results.csv").groupby(["schedule", "model.width"])) == 4
    assert "Cosine: none, model.width 32" in printed
    assert Path("out/width.png").exists()
    assert Path("out/gde_parts.png").exists()


@pytest.mark.usefixtures("no_launcher")
@pytest.mark.parametrize(("more", "steps"), [([], [0, 10, 20]), (["gde.points=2"], [0, 23])])
def test_a_recipes_even_steps_yield_to_the_users_points_but_not_the_studys(run, more, steps):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/even.yaml").write_text("gde.every: 10\ngde.batches: 2")
    options = ["experiment=even", "study=gradients", "study.seeds=1", *TINY[:3], *more]
    assert "damaged" not in run("sweep", "--config-dir", "conf", *options, "output_dir=out")
    assert Path("out/paper_gde.png").exists()
    tables = Path("out").glob("runs/*/gradients.csv")
    assert [pd.read_csv(table)["step"].tolist() for table in tables] == [steps] * 2


FRAGILE = """
import os, pathlib
from torch import nn

class Net(nn.Sequential):
    def __init__(self, fate):
        super().__init__(nn.Flatten(), nn.Dropout(), nn.Linear(196, 10))
        self.fate = fate

    def forward(self, x):
        if len(x) > 2 and not pathlib.Path("mended").exists():
            if self.fate == "killed":
                os.kill(os.getpid(), 9)
            if self.fate == "raises":
                raise RuntimeError("out of luck")
        return super().forward(x)
"""


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_failed_or_killed_job_costs_no_other_and_is_retried(run, launcher, monkeypatch):
    if launcher == "submitit_local":  # it would wait 15 s for the result of each killed job
        Path("site").mkdir()
        Path("site/sitecustomize.py").write_text(
            "import submitit\nsubmitit.Job._results_timeout_s = 1"
        )
        monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=":")
    module = f"net_{uuid.uuid4().hex}"
    Path(f"{module}.py").write_text(FRAGILE)
    command = [
        "train",
        "-m",
        *TINY,
        f"model._target_={module}.Net",
        "+model.fate=killed,raises,lives",
    ]
    command += ["output_dir=out"]
    printed = run(*command, f"hydra/launcher={launcher}", code=1)
    statuses = {
        f.name.split("fate=")[1].split("-")[0]: summary(f)["status"]
        for f in Path("out").glob("Net*")
    }
    assert statuses == {"killed": "failed", "raises": "failed", "lives": "finished"}
    assert "out of luck" in printed
    assert "train.log" in printed
    Path("mended").touch()
    assert "2 runs to train, 1 already done" in run(*command, "hydra.launcher.n_jobs=1")


def test_local_jobs_share_the_cores(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    launcher = choose_launcher(Composer(["device=cpu"]).raw)
    assert (launcher.workers, launcher.threads(runs=100), launcher.threads(runs=2)) == (8, 1, 4)
    assert choose_launcher(Composer(["device=cpu", "threads=4"]).raw).workers == 2


@pytest.mark.usefixtures("no_launcher")
def test_diagnose_chooses_on_validation_and_confirms_on_fresh_seeds(run):
    options = [
        *TINY,
        "dataset.train_size=4000",
        "epochs=2",
        "dropout.rate=0.5",
        "optimizer.lr=0.01",
    ]
    options += ["diagnose.seeds=4", "diagnose.search_seeds=1", "diagnose.rate_factors=[0.2]"]
    options += ["diagnose.lr_factors=[]"]
    printed = run("diagnose", *options, "output_dir=out")
    verdict = json.loads(Path("out/verdict.json").read_text())
    assert verdict["regime"] == "underfitting"
    assert verdict["tested"]["schedule"] == "early"
    assert printed.index("in roughly") < printed.index("Finding the regime")
    assert verdict["command"] in printed
    for part, split, fresh in (("tuning", "validation", False), ("runs", "test", True)):
        for folder in Path("out", part).glob("mlp*"):
            assert (summary(folder)["evaluate_on"], "seed100" in folder.name) == (split, fresh)
    table = pd.read_csv("out/results.csv")
    means = table.groupby("schedule")["test_accuracy"].mean()
    assert verdict["gain"]["mean"] == pytest.approx(means["early"] - means["none"])
    run(*shlex.split(verdict["command"])[1:])
    again = run("diagnose", *options, "output_dir=out")
    assert set(re.findall(r": (\d+) runs to train", again)) == {"0"}


@pytest.mark.usefixtures("no_launcher")
def test_choices_and_sentences_follow_a_metric_where_lower_is_better(run):
    options = [*PENGUINS, "task.metric=loss", "study=lr", "study.values=[0.001,0.05]"]
    printed = run("sweep", *options, "study.seeds=2", "study.tune_seeds=1", "output_dir=sweep")
    assert "Lower is better" in " ".join(printed.split())
    for pick in json.loads(Path("sweep/sweep.json").read_text())["picks"]:
        assert pick["value"] == min(pick["validation"], key=lambda pair: pair[1])[0] == 0.05

    options = [*PENGUINS, "task.metric=loss", "dropout.rate=0.8", "diagnose.seeds=4"]
    options += ["diagnose.search_seeds=1", "diagnose.rate_factors=[1]", "diagnose.lr_factors=[]"]
    run("diagnose", *options, "output_dir=diagnosis")
    verdict = json.loads(Path("diagnosis/verdict.json").read_text())
    losses = pd.read_csv("diagnosis/results.csv").groupby("schedule")["test_loss"].mean()
    assert verdict["regime"] == "underfitting"
    assert verdict["gain"]["mean"] == pytest.approx(losses["none"] - losses["early"])
    assert f"{losses['early'] - losses['none']:+.4f} [" in verdict["text"][3]
    assert "accuracy" not in " ".join(verdict["text"])


def test_a_report_names_the_file_of_data(run, no_launcher):
    run("train", "-m", *PENGUINS, "seed=0", "gde.enabled=false", "output_dir=out")
    run("report", "out")
    assert "<h1>Report: mlp on penguins.csv</h1>" in Path("out/report.html").read_text()
