"""Stopping, resuming, identity, and the run folder's format."""

import errno
import json
import os
import random
import runpy
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    COMMAND,
    PENGUINS,
    ROOT,
    TINY,
    StopAfter,
    assert_same_run,
    prepared,
    summary,
    train_in,
    weights,
    write_images,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from early_late.base.errors import Stopped, UserError
from early_late.data.splits import Request
from early_late.data.streaming import streamed
from early_late.store.folder import locked

FIXTURE = ROOT / "tests/fixtures/format_1"
STREAMED = ["dataset=folder", "dataset.root=images", "dataset.cache=cache", "dataset.stream=true"]


@pytest.mark.parametrize(
    "options",
    [
        TINY,
        [
            *TINY,
            "model=cnn",
            "optimizer=sgd_momentum",
            "dropout.kind=drop_connect",
            "augment.erase=0.5",
        ],
        [
            *STREAMED,
            *TINY[2:],
            "model=resnet_micro",
            "batch_size=4",
            "augment.crop=true",
            "augment.mixup=1",
        ],
    ],
)
def test_a_run_stopped_again_and_again_ends_the_same(options):
    write_images("images")
    run = prepared(*options, "schedule.cutoff_epoch=1.5")
    [whole] = train_in("whole", [run])
    for looks in range(1, 1000, 7):
        try:
            [resumed] = train_in("resumed", [run], stop=StopAfter(looks))
            break
        except Stopped:
            assert summary(run.folder.path)["status"] == "interrupted"
    assert looks > 15
    assert_same_run(whole, resumed)
    steps = [event.step for event in EventAccumulator(str(resumed)).Reload().Scalars("loss/train")]
    assert steps == [run.steps(epoch) for epoch in (1, 2, 3)]


def test_a_full_disk_leaves_the_last_checkpoint(monkeypatch):
    run = prepared(*TINY)
    [whole] = train_in("whole", [run])
    with pytest.raises(Stopped):
        train_in("full", [run], stop=StopAfter(20))
    saved = run.folder.checkpoint.read_bytes()

    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        train_in("full", [run], watch=lambda *_: patch.setattr(os, "fsync", no_space))
    assert run.folder.checkpoint.read_bytes() == saved
    assert_same_run(whole, *train_in("full", [run]))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits_quietly_also_with_loader_workers(number):
    write_images("images")
    command = [*COMMAND, "train", *STREAMED, "epochs=100000", "gde.enabled=false", "output_dir=out"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while not Path("out/checkpoint.pt").exists() and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, number)
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, len(errors.splitlines())) == (128 + number, 1), errors
    assert summary("out")["status"] == "interrupted"
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2])
def test_a_loader_worker_outlives_a_signal_that_comes_as_it_starts(monkeypatch, number):
    # torch calls this in each worker, after it has put in its own handlers and before ours.
    monkeypatch.setattr(
        torch.multiprocessing, "_set_thread_name", lambda _: os.kill(os.getpid(), number)
    )
    requests = [Request(np.arange(2)), Request(np.arange(2, 4))]
    batches = streamed(lambda r: (torch.tensor(r.indices),) * 2, requests, 1, torch.device("cpu"))
    assert [inputs.tolist() for inputs, _ in batches] == [[0, 1], [2, 3]]


def test_a_sweep_killed_at_random_moments_ends_the_same(run, no_launcher):
    """As scripts/kill_sweep.py, but every kill waits for an epoch to end.

    A run that is stopped before its first step has nothing to resume. And the runs are long
    enough to outlast both kills, each of which may take a second to reach the workers.
    """
    script, rng = runpy.run_path(str(ROOT / "scripts/kill_sweep.py")), random.Random(0)
    folder = Path("killed")
    script["SWEEP"] += ["gde.points=3", "epochs=12", "study.seeds=1"]

    def logs():
        return "".join(log.read_text() for log in sorted(folder.glob("runs/*/train.log")))

    for number in (signal.SIGINT, signal.SIGKILL):  # a stop that saves, and one that cannot
        epochs, process = logs().count("\nepoch "), script["start"](folder)
        while logs().count("\nepoch ") == epochs and process.poll() is None:
            time.sleep(0.02)
        time.sleep(rng.uniform(0, 0.1))
        assert process.poll() is None, process.communicate()[1]
        script["kill"](process, number)
    run(*script["SWEEP"], f"output_dir={folder}")
    assert "Resumed" in logs()

    run(*script["SWEEP"], "output_dir=undisturbed")
    assert script["tables"](folder) == script["tables"](Path("undisturbed")) != {}


def test_a_run_that_fails_costs_the_others_of_its_job_nothing(monkeypatch):
    monkeypatch.setattr("early_late.launch.runner.speed_ups.stack_size", lambda loader, count: 1)
    runs = [prepared(*PENGUINS, f"schedule={name}") for name in ("none", "standard")]

    def fail_the_first(trainer):
        if trainer.run is runs[0]:
            raise RuntimeError("out of luck")

    with pytest.raises(RuntimeError, match="out of luck"):
        train_in("runs", runs, watch=fail_the_first)
    assert [summary(run.folder.path)["status"] for run in runs] == ["failed", "finished"]


def test_identity_ignores_what_does_not_decide_the_result():
    none = prepared(*TINY, "schedule=none").identity
    unused = ["dropout.rate=0.5", "schedule.cutoff_epoch=1", "threads=7", "dataset.cache=elsewhere"]
    assert prepared(*TINY, "schedule=none", *unused).identity == none
    for change in ("seed=1", "optimizer.lr=0.1", "model.width=8", "dataset.evaluate_on=validation"):
        assert prepared(*TINY, "schedule=none", change).identity != none


def test_a_folder_is_never_taken_over(run, refused):
    run("train", *TINY, "output_dir=out")
    assert "optimizer.lr (0.004 there, 0.01 here)" in refused(
        "train", *TINY, "optimizer.lr=0.01", "output_dir=out"
    )
    assert "other results" in refused("sweep", *TINY, "output_dir=out")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("train", "config.yaml"),
        ("train", "events.out.tfevents.1.host"),
        ("train", ".lock"),
        ("sweep", "table.tex"),
        ("sweep", "cutoff.pdf"),
    ],
)
def test_a_users_own_files_are_never_replaced(refused, command, name):
    Path(name).write_text("precious")
    assert name in refused(command, *TINY, "output_dir=.")
    assert Path(name).read_text() == "precious"


def test_two_processes_never_write_to_one_run():
    run = prepared(*TINY)
    with pytest.raises(Stopped):
        train_in("runs", [run], stop=StopAfter(5))
    with locked(run.folder.path), pytest.raises(UserError, match="Another process"):
        train_in("runs", [run])
    assert summary(run.folder.path)["status"] == "interrupted"


def test_the_fixture_of_format_1_evaluates_and_reports(run):
    shutil.copytree(FIXTURE, "moved")
    recorded = summary("moved")
    assert f" {recorded['test_accuracy']:.2f}%  {recorded['test_loss']:.4f}" in run(
        "evaluate", "moved"
    )
    run("report", "moved", "output_dir=report")
    assert pd.read_csv("report/results.csv")["test_loss"][0] == pytest.approx(recorded["test_loss"])


def test_a_moved_run_resumes_from_its_own_config(run):
    original = prepared(*TINY, "model=cnn", "schedule=late")
    [whole] = train_in("whole", [original])
    with pytest.raises(Stopped):
        train_in("cluster", [original], stop=StopAfter(25))
    shutil.move(original.folder.path, "moved here")
    assert "Resuming" in run("train", "--config-dir", "moved here", "output_dir=moved here")
    assert_same_run(whole, "moved here")


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "code", "newer", "other data"])
def test_a_damaged_or_newer_folder_gets_a_message(refused, damage):
    shutil.copytree(FIXTURE, "run")
    checkpoint, message, extra = Path("run/checkpoint.pt"), "damaged", []
    content = checkpoint.read_bytes()
    if damage == "truncated":
        checkpoint.write_bytes(content[: len(content) // 2])
    elif damage == "flipped":
        head = weights("run")["head.weight"].numpy().tobytes()
        checkpoint.write_bytes(content.replace(head, head[::-1]))
    elif damage == "code":
        torch.save({"format_version": 1, "model": Payload()}, checkpoint)
    elif damage == "newer":
        Path("run/summary.json").write_text(json.dumps(summary("run") | {"format_version": 99}))
        message = "Upgrade"
    else:
        message, extra = "the data", ["dataset.split_seed=5"]
    assert message in refused("evaluate", "run", *extra)
    assert not Path("ran").exists()
