"""`early-late sweep -- ...` and `diagnose -- ...`, on real processes."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from helpers import COMMAND, ROOT, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SMALL = ["study.seeds=2", "study.shares=[0.5]", "study.references=[none]", "output_dir=out"]
# It stands in for torch, which would take each trial two seconds to import.
PRELUDE = """
import json, os, pathlib, random, sys, time, types
for name in ("torch", "early_late.dropout.scheduler", "early_late.dropout.sites",
             "early_late.gradients.statistics"):
    sys.modules[name] = type("Stub", (), {"__getattr__": lambda *_: type})()
sys.modules["torch"].nn = types.SimpleNamespace(Module=type)
from early_late import current_trial
trial = current_trial()
"""
REPORT = """
noise = random.Random(repr(trial)).gauss(0, 0.01)
effect = {"none": 0, "standard": -1, "early": 1}[trial.schedule] * trial.rate
score = trial.seed + effect - abs(trial.lr_factor - 1) + noise
trial.report(score + 0 * len(trial.split), higher_is_better=True)
"""


def script(middle="", end=REPORT):
    Path("train.py").write_text(PRELUDE + middle + end)
    return ["--", sys.executable, "train.py"]


def statuses():
    return sorted(
        summary(file.parent)["status"] for file in Path("out").glob("runs/*/summary.json")
    )


def test_the_readmes_script_gives_the_cutoff_figure_and_gde_and_still_runs_alone(run):
    code = re.search(r"```python\n(# train.py\n.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    Path("train.py").write_text(code + "assert scheduler.rate == 0")
    run("sweep", *SMALL, "study.seeds=1", "--", sys.executable, "train.py")
    assert {"cutoff.png", "gradients.png"} <= {path.name for path in Path("out").iterdir()}
    events = EventAccumulator("out/tensorboard/none").Reload()
    scores = pd.read_csv("out/results.csv").set_index("schedule")["test_score"]
    assert events.Scalars("score/test")[-1].value == pytest.approx(scores["none"])
    assert scores["none"] != scores["early"] and len(events.Scalars("gradients/gde")) > 2


def test_run_by_itself_a_script_keeps_its_own_rates(capsys):
    from torch import nn

    from early_late import current_trial

    current_trial.cache_clear()
    trial, model = current_trial(), nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.3))
    trial.scheduler(model, total_steps=10).step()
    trial.report(1.0, higher_is_better=True)
    assert (trial.seed, trial.lr_factor, trial.split, model[1].p) == (0, 1, "validation", 0.3)
    assert len(capsys.readouterr().err.splitlines()) == 1 and not list(Path().iterdir())


def test_a_crash_costs_no_other_trial_and_words_arrive_unchanged(run):
    words = ["a b", "$HOME", "--help", "x=[1,2]", "--", "*"]
    command = script(
        f"assert sys.argv[1:] == {words!r}\n"
        "print('the log of seed', trial.seed)\n"
        "assert trial.seed == 0 or not trial.rate or os.path.exists('mended'), 'out of luck'\n"
    )
    printed = run("sweep", *SMALL, *command, *words, code=1)
    assert statuses() == ["failed", "finished", "finished", "finished"]
    assert "the log of seed 1" in printed and "AssertionError: out of luck" in printed
    Path("mended").touch()
    printed = run("sweep", *SMALL, *command, *words)
    assert "as a check: 1 run " in printed and "1 run to train, 3 already done" in printed


@pytest.mark.parametrize(
    ("middle", "end", "words"),
    [
        ("", "", "reported nothing"),
        ("", "trial.report(trial.seed, higher_is_better=True)", "never read trial.rate"),
        ("open('best.pt', 'w').close(); open('best.pt').close()", REPORT, "trial.output_dir"),
    ],
)
def test_a_script_that_cannot_be_studied_is_told_after_its_first_trial(run, middle, end, words):
    options = [*SMALL, "hydra.launcher.n_jobs=2"]
    assert words in run("sweep", *options, *script(middle, end), code=1)
    if statuses() == ["finished"]:  # that trial must not let the others through later
        assert words in run("sweep", *options, "resume=true", *script(middle, end), code=1)
    assert len(statuses()) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["study=warmup"], "varies warmup_epochs"),
        (["study=gradients"], "log_gradients"),
        (["study.values=[1]"], "study.shares"),
        (["study=lr", "study.values=[1]"], "study.lr_factors"),
        (["epochs=3"], "does not reach your own loop"),
        (["schedule=increasing", "study=rate"], "cannot take"),
        (["--", "train.py"], "no program"),
    ],
)
def test_what_a_trial_cannot_do_is_refused(refused, words, message):
    assert message in refused("sweep", *words, *script())


@pytest.mark.parametrize(("study", "runs"), [("late", 9), ("rate", 8), ("grid", 21), ("lr", 72)])
def test_the_other_studies_are_planned(run, study, runs):
    printed = run("sweep", f"study={study}", "study.seeds=1", "dry_run=true", *script())
    assert f"{runs} runs to train" in printed


def test_each_worker_gets_a_gpu_and_only_the_first_rank_reports(run, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    as_rank_1 = "os.environ['RANK'] = '1'\ntrial.report(-99, higher_is_better=True)"
    command = script("print(os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(1)", REPORT + as_rank_1)
    run("sweep", *SMALL, "hydra.launcher.n_jobs=2", *command)
    assert {log.read_text() for log in Path("out").glob("runs/*/train.log")} == {"5\n", "7\n"}
    assert pd.read_csv("out/results.csv")["test_score"].min() > -1


def test_ctrl_c_ends_the_scripts_and_an_edit_starts_anew(run):
    waits = "if trial.seed and not os.path.exists('go'): print(os.getpid()); time.sleep(99)\n"
    command = ["sweep", *SMALL, *script(waits)]
    process = subprocess.Popen([*COMMAND, *command], stderr=subprocess.PIPE, text=True)
    while not (pids := "".join(p.read_text() for p in Path("out").glob("runs/*/train.log"))):
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    assert "Stopped" in process.communicate(timeout=60)[1]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pids.split()[0]), 0)
    assert "interrupted" in statuses() and "failed" not in statuses()

    Path("go").touch()
    script(end=REPORT.replace("score + 0", "score + 1"))
    assert "start anew" in run(*command)
    assert statuses() == ["finished"] * 4 and list(Path("out/earlier_reports/1/runs").iterdir())


def test_a_script_gets_a_verdict_in_its_own_direction_also_after_a_first_crash(run):
    options = ["diagnose.max_runs=10", "diagnose.lr_factors=[]", "output_dir=out"]
    crash_once = "if not os.path.exists('tried'): open('tried', 'w'); sys.exit(3)\n"
    loss = REPORT.replace("0.01", "0.0001").replace("(score", "(-score").replace("True", "False")
    assert "exited with 3" in run("diagnose", *options, *script(crash_once, loss), code=1)
    printed = run("diagnose", *options, *script(crash_once, loss))
    verdict = json.loads(Path("out/verdict.json").read_text())
    assert (verdict["regime"], verdict["schedule"]) == ("underfitting", "early")
    assert verdict["gain"]["mean"] == pytest.approx(verdict["rate"], abs=1e-3)
    assert "Train with early dropout" in printed
