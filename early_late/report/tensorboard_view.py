"""A report for TensorBoard: a run for each arm, and one that holds the figures and tables.

The files are put together in memory, since `Outputs` must know what it writes.
"""

import hashlib
import io
import math
import re
from collections import defaultdict
from typing import Any

import pandas as pd
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from early_late.report.collect import ArmResults, Results
from early_late.report.curves import change_curves, curves_of, mean_curve
from early_late.report.tables import Table, escape_markdown
from early_late.store.outputs import TENSORBOARD

Values = dict[int, list[Summary.Value]]  # by step


def tensorboard_files(
    results: Results, answer: list[str], tables: dict[str, Table], images: dict[str, bytes]
) -> dict[str, bytes]:
    """By their paths in the report's folder."""
    arms = [arm for arm in results.arms if arm.finished]
    runs: dict[str, Values] = {"report": {}}
    charts: dict[str, str] = {}
    for arm in arms:
        values: Values = defaultdict(list)
        values[0] += hparams_pb(_hparams(results, arm), arm.name, start_time_secs=0).value
        for tag, (title, table, column) in _curves(results, arm).items():
            if not table.empty and table[column].notna().any():
                _add_curve(values, tag, table, column)
                charts[tag] = title
        name = re.sub(r"[^\w.,+ -]", "_", arm.name).lstrip(". ")[:60]
        runs[f"{name} {arm.key}" if name in runs else name] = values

    texts = {"Answer": "\n\n".join(map(escape_markdown, answer))}
    texts |= {heading: (table.brief or table).markdown() for heading, table in tables.items()}
    text = "\n\n".join(f"### {heading}\n\n{body}" for heading, body in texts.items())
    # TensorBoard's Markdown shows the backslash before a "<".
    report = [_margin_charts(charts), *text_pb("report", text.replace("\\<", "&lt;")).value]
    for name, png in images.items():
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(width=width, height=height, encoded_image_string=png)
        report.append(Summary.Value(tag=f"figures/{name}", image=image))
    runs["report"] = {0: report}

    # Not the clock, so that the same results give the same files.
    folders = [run.folder.path for arm in arms for run in arm.finished.values()]
    ended = max((folder / "summary.json").stat().st_mtime for folder in folders)
    files = {}
    for name, values in runs.items():
        content = _event_file(values, ended)
        # A running TensorBoard reads each file only once, so new content needs a new name.
        version = f"{ended:.0f}.{hashlib.sha256(content).hexdigest()[:10]}"
        files[f"{TENSORBOARD}/{name}/events.out.tfevents.{version}"] = content
    return files


def _curves(results: Results, arm: ArmResults) -> dict[str, tuple[str, pd.DataFrame, str]]:
    """By tag: the chart's title, the rows of all seeds, and the column to take from them."""
    epochs, changes = curves_of(arm, "epochs.csv"), change_curves(arm, "epochs.csv")
    for table in (epochs, changes):
        if not table.empty:
            table["step"] = (table["epoch"] * arm.total_steps / arm.settings["epochs"]).round()
    metric, split = results.metric, arm.settings["dataset.evaluate_on"]
    tag, title, column = f"{metric.name}/{split}", metric.heading(split), metric.column()
    return {
        tag: (title, epochs, column),
        "loss/train": ("Train loss", epochs, "train_loss"),
        "gradients/gde": ("Gradient direction error", curves_of(arm, "gradients.csv"), "gde"),
        f"{tag}_minus_none": (f"{title} minus no dropout's", changes, column),
        "loss/train_minus_none": ("Train loss minus no dropout's", changes, "train_loss"),
        "schedule/mean_dropout_rate": ("Mean drop rate", epochs, "dropout_rate"),
    }


def _add_curve(values: Values, tag: str, table: pd.DataFrame, column: str) -> None:
    for step, mean, margin in pd.concat(mean_curve(table, "step", column), axis=1).itertuples():
        if math.isnan(margin):  # one seed
            margin = 0
        for name, value in zip(_series(tag), (mean, mean - margin, mean + margin), strict=True):
            values[int(step)].append(Summary.Value(tag=name, simple_value=value))


def _series(tag: str) -> tuple[str, str, str]:
    """The tags of a mean and of its interval's ends. The tilde sorts those last."""
    return tag, f"~interval/{tag}/low", f"~interval/{tag}/high"


def _margin_charts(titles: dict[str, str]) -> Summary.Value:
    layout = layout_pb2.Layout()
    category = layout.category.add(title="Mean over seeds, with its 95% interval")
    for tag, title in titles.items():
        mean, low, high = _series(tag)
        category.chart.add(title=title).margin.series.add(value=mean, lower=low, upper=high)
    return Summary.Value(
        tag=metadata.CONFIG_SUMMARY_TAG,
        metadata=metadata.create_summary_metadata(),
        tensor=make_tensor_proto(layout.SerializeToString()),
    )


def _hparams(results: Results, arm: ArmResults) -> dict[str, Any]:
    """TensorBoard cannot sort a key that has both numbers and text."""
    hparams = {}
    for key in ("schedule.name", *results.shown):
        known = [a.settings[key] for a in results.arms if a.settings.get(key) is not None]
        numeric = all(isinstance(value, int | float) for value in known)
        if (value := arm.settings.get(key)) is not None:
            hparams[key] = value if numeric else str(value)
    return hparams


def _event_file(values: Values, time: float) -> bytes:
    content = io.BytesIO()
    writer = RecordWriter(content)
    writer.write(Event(wall_time=time, file_version="brain.Event:2").SerializeToString())
    for step in sorted(values):
        event = Event(wall_time=time, step=step, summary=Summary(value=values[step]))
        writer.write(event.SerializeToString())
    return content.getvalue()
