"""A report for TensorBoard: a run for each arm, and one that holds the figures and tables."""

import io
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from early_late.report.figures import Drawing
from early_late.report.results import ArmResults, Results
from early_late.report.tables import Table, escape_markdown
from early_late.store.outputs import TENSORBOARD
from early_late.studies.statistics import mean_and_margin


def tensorboard_files(
    results: Results, answer: list[str], tables: dict[str, Table], drawings: list[Drawing]
) -> dict[str, bytes]:
    """The event files, by their paths in the report's folder, for `Outputs` to write there."""
    texts = {"Answer": "\n\n".join(map(escape_markdown, answer))}
    texts |= {heading: (table.brief or table).markdown() for heading, table in tables.items()}
    text = "\n\n".join(f"### {heading}\n\n{body}" for heading, body in texts.items())
    with TemporaryDirectory() as scratch, SummaryWriter(Path(scratch, "report")) as report:
        report.add_text("report", text.replace("\\<", "&lt;"))  # it would show the backslash
        for drawing in drawings:
            pixels = np.array(Image.open(io.BytesIO(drawing.png)))
            report.add_image(f"figures/{drawing.name}", pixels, dataformats="HWC")
        charts: dict[str, list] = {}
        for arm in results.finished_arms:
            name = re.sub(r"[^\w.,+ -]", "_", arm.name).lstrip(". ")[:60]
            if Path(scratch, name).exists():
                name += f" {arm.key}"
            with SummaryWriter(Path(scratch, name)) as writer:
                charts |= _write_arm(writer, results, arm)
        report.add_custom_scalars({"Mean over seeds, with its 95% interval": charts})
        report.flush()
        files = Path(scratch).glob("*/*")
        return {f"{TENSORBOARD}/{f.parent.name}/{f.name}": f.read_bytes() for f in files}


def _write_arm(writer: SummaryWriter, results: Results, arm: ArmResults) -> dict[str, list]:
    """Log the arm's settings and curves. Returns a margin chart for each curve, by its title."""
    # Only the start of the session: add_hparams would add a second run.
    writer._get_file_writer().add_summary(hparams(_hparams(results, arm), {})[1])
    charts = {}
    for tag, (title, curve) in _curves(results, arm).items():
        mean, margin = mean_and_margin(curve)
        margin = margin.fillna(0)  # one seed
        # The tilde sorts the interval's ends last.
        low, high = f"~interval/{tag}/low", f"~interval/{tag}/high"
        for name, values in {tag: mean, low: mean - margin, high: mean + margin}.items():
            for step, value in values.items():
                writer.add_scalar(name, value, round(step))
        if not curve.empty:
            charts[title] = ["Margin", [tag, low, high]]
    return charts


def _curves(results: Results, arm: ArmResults) -> dict[str, tuple[str, pd.DataFrame]]:
    """By tag: the chart's title, and the curve by step."""

    def by_step(curve: pd.DataFrame) -> pd.DataFrame:
        return curve.set_axis(curve.index * arm.total_steps / arm.settings.get("epochs", 1))

    split = arm.settings["dataset.evaluate_on"]
    measures = {
        f"{results.metric.name}/{split}": (results.metric.heading(split), results.metric.column()),
        "loss/train": ("Train loss", "train_loss"),
    }
    curves = {}
    for tag, (title, column) in measures.items():
        curves[tag] = title, by_step(arm.curve(column))
        if arm.baseline:
            change = by_step(arm.curve_change(column))
            curves[f"{tag}_minus_{arm.baseline.schedule}"] = f"{title} minus the baseline's", change
    return curves | {
        "gradients/gde": ("Gradient direction error", arm.curve("gde")),
        "schedule/mean_dropout_rate": ("Mean drop rate", by_step(arm.curve("dropout_rate"))),
    }


def _hparams(results: Results, arm: ArmResults) -> dict[str, Any]:
    """The settings that name the arms. TensorBoard cannot sort a key with both numbers and text."""
    values = {}
    for key in ("schedule.name", *results.shown):
        known = [a.settings[key] for a in results.arms if a.settings.get(key) is not None]
        numeric = all(isinstance(value, int | float) for value in known)
        if (value := arm.settings.get(key)) is not None:
            values[key] = value if numeric else str(value)
    return values
