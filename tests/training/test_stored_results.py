"""Numbers that version 0.1.0 gave. Changing one is a decision, and belongs in the changelog."""

import pandas as pd
import pytest
from helpers import TINY


@pytest.mark.parametrize(
    ("options", "train_loss", "test_loss", "gde"),
    [
        ("model=mlp", 2.146318, 2.156349, 0.120184),
        (
            "model=cnn schedule=standard augment.crop=true augment.mixup=0.5",
            1.324328,
            1.313281,
            0.285862,
        ),
        (
            "model=vit_micro model.depth=2 dropout.kind=stochastic_depth schedule=late",
            2.090729,
            2.079615,
            0.211613,
        ),
        (
            "model.depth=2 optimizer=sgd_momentum dropout.kind=drop_connect schedule=increasing "
            "accumulation_steps=2 clip_grad_norm=1",
            1.742851,
            1.775015,
            0.196431,
        ),
    ],
)
def test_the_arithmetic_is_unchanged(run, options, train_loss, test_loss, gde):
    run("train", *TINY, *options.split(), "device=cpu", "output_dir=out")
    last = pd.read_csv("out/epochs.csv").iloc[-1]
    # The margins leave room for another CPU's rounding, but not for other masks or batches.
    assert [last.train_loss, last.test_loss] == pytest.approx([train_loss, test_loss], abs=2e-4)
    assert pd.read_csv("out/gradients.csv")["gde"].iloc[-1] == pytest.approx(gde, abs=1e-3)
