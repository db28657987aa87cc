"""Two gloo ranks against one process."""

import subprocess
import sys

import pandas as pd
import torch
from helpers import TINY, prepared, step_once, summary, trainer_of, weights

from early_late.launch.worker import claim_slot
from early_late.training.devices import Ranks, pick_device

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def test_two_ranks_give_the_metrics_and_gde_of_one_process(run):
    # Odd sizes everywhere, so that the ranks' shares are uneven.
    options = [
        *TINY,
        "dataset.train_size=511",
        "batch_size=63",
        "accumulation_steps=2",
        "device=cpu",
    ]
    options += ["schedule=none", "model=cnn", "optimizer=sgd_momentum", "ema_decay=0.5"]
    run("train", *options, "output_dir=one")
    command = [
        *TORCHRUN,
        "--local-addr=127.0.0.1",
        "-m",
        "early_late",
        "train",
        *options,
        "output_dir=two",
    ]
    printed = subprocess.check_output(command, text=True)
    assert printed.count("Results:") == 1
    assert summary("two")["processes"] == 2
    torch.testing.assert_close(weights("one"), weights("two"), atol=1e-4, rtol=1e-3)
    for name in ("epochs.csv", "gradients.csv"):
        one, two = (pd.read_csv(f"{folder}/{name}") for folder in ("one", "two"))
        pd.testing.assert_frame_equal(one, two, rtol=1e-3)


def test_ranks_draw_different_masks():
    def mask_of(rank):
        trainer = trainer_of(prepared(*TINY, "model=cnn"), ranks=Ranks(torch.device("cpu"), rank))
        masks = []
        trainer.model.dropout1.register_forward_hook(lambda *seen: masks.append(seen[2] == 0))
        step_once(trainer)
        return masks[0]

    assert torch.equal(mask_of(0), mask_of(0))
    assert not torch.equal(mask_of(0), mask_of(1))


def test_workers_spread_over_the_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    workers = [claim_slot.__wrapped__(tmp_path) for _ in range(3)]
    assert [pick_device("auto", slot).index for slot, _ in workers] == [0, 1, 0]
