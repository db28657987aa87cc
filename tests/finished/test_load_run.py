"""`load_run` gives the curves that training recorded."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import PENGUINS

from early_late import load_run


@pytest.mark.parametrize("probe", ["true", "false"])
def test_the_curves_survive_a_missing_or_cut_off_file(run, probe):
    run("train", *PENGUINS, f"gde.enabled={probe}", "output_dir=out")
    epochs, gradients = Path("out/epochs.csv"), Path("out/gradients.csv")
    expected = pd.read_csv(epochs), pd.read_csv(gradients)
    epochs.write_bytes(epochs.read_bytes()[:-10])
    gradients.unlink()
    loaded = load_run("out")
    pd.testing.assert_frame_equal(loaded.epochs, expected[0])
    pd.testing.assert_frame_equal(loaded.gradients, expected[1])
