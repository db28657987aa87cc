"""Where and in which precision a command trains, and what it says of that."""

import json
from pathlib import Path

import pytest
import torch
from helpers import PENGUINS, TINY, prepared

from early_late.base.errors import UserError

CNN = [*TINY, "model=cnn", "epochs=1", "gde.enabled=false"]
COMMANDS = {
    "train": ["train", *CNN],
    "multirun": ["train", "-m", *CNN, "seed=0,1"],
    "sweep": ["sweep", *CNN, "study=rate", "study.values=[0.1]", "study.seeds=1"],
}


@pytest.mark.usefixtures("no_launcher")
@pytest.mark.parametrize(
    ("command", "folder"),
    [("train", []), ("train", ["output_dir=o"]), ("multirun", []), ("sweep", [])],
)
def test_what_comes_back_on_another_gpu_keeps_its_precision(run, monkeypatch, command, folder):
    assert "Training on the CPU, in fp32." in run(*COMMANDS[command], *folder)
    before = set(Path().rglob("identity.json"))
    monkeypatch.setattr("early_late.training.precision.has_fast_bf16", lambda device: True)
    assert "in fp32." in run(*COMMANDS[command], *folder)
    assert set(Path().rglob("identity.json")) == before
    assert "in bf16." in run(*COMMANDS[command], "optimizer.lr=0.01", "dry_run=true")


def test_a_precision_that_was_asked_for_does_not_become_the_default(run):
    run("train", *CNN, "precision=bf16")
    run("train", *CNN)
    stored = [json.loads(path.read_text()) for path in Path().rglob("identity.json")]
    assert sorted(each["identity"]["precision"] for each in stored) == ["bf16", "fp32"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
def test_a_gpu_that_torch_cannot_use_is_named(run, monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    assert "an NVIDIA GPU that torch" in run("train", *PENGUINS, "dry_run=true")
    assert "NVIDIA" not in run("train", *PENGUINS, "dry_run=true", "device=cpu")


def test_dropout_in_frozen_attention_is_refused_on_mps():
    options = [*TINY, "model=vit_micro", "model.depth=2", "precision=fp32"]
    frozen = "optimizer.freeze=[net.blocks.0]"
    prepared(*options, frozen)
    prepared(*options, "device=mps")
    prepared(*options, frozen, "device=mps", "dropout.exclude=[net.blocks.0.attn]")
    with pytest.raises(UserError, match=r"frozen attention, as in net\.blocks\.0\.attn"):
        prepared(*options, frozen, "device=mps")
