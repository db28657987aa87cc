"""Everything works with fast/ deleted."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, PENGUINS, ROOT, summary


def test_a_sweep_gives_the_same_results_up_to_rounding(run):
    left_out = shutil.ignore_patterns("fast", "*.npz", "austen")
    for name in ("early_late", "conf"):
        shutil.copytree(ROOT / name, f"copy/{name}", ignore=left_out)
    environment = os.environ | {"PYTHONPATH": str(Path("copy").absolute())}
    study = ["study.seeds=1", "study.values=[1]", "study.references=[none]", "output_dir=out"]
    subprocess.run([*COMMAND, "sweep", *PENGUINS, *study], env=environment, check=True)
    [plain] = Path("out/runs").glob("*early*")
    run("train", *PENGUINS, "schedule=early", "schedule.cutoff_epoch=1", "output_dir=stacked")
    assert "a stack" in Path("stacked/train.log").read_text()
    assert "a stack" not in (plain / "train.log").read_text()
    assert summary(plain)["test_loss"] == pytest.approx(summary("stacked")["test_loss"], rel=1e-4)
