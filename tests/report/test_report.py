"""The report, on folders whose numbers we chose."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import PENGUINS, ROOT, summary
from scipy import stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from early_late.base.console import console, show_table
from early_late.report import paper
from early_late.report.answer import answer
from early_late.report.collect import collect
from early_late.report.curve_figures import draw_gde_parts, draw_gradients, draw_training
from early_late.report.gradient_tables import gde_parts_table
from early_late.report.main_figure import draw_comparison, draw_heat_map
from early_late.report.tables import arm_table, tuning_table
from early_late.report.write import show
from early_late.store.folder import RunFolder
from early_late.store.identity import arm_key
from early_late.store.manifest import Manifest

FIXTURE = ROOT / "tests/fixtures/format_1"


def write_run(parent, schedule, seed, accuracy, status="finished", label="mlp", **settings):
    description, summary = (
        json.loads((FIXTURE / f"{n}.json").read_text()) for n in ("identity", "summary")
    )
    description["identity"] |= {"schedule.name": schedule, "seed": seed} | settings
    summary |= {"status": status, "test_accuracy": accuracy, "error": "no memory"}
    folder = Path(parent, f"run{len(list(Path().glob('*/*')))}")
    shutil.copytree(FIXTURE, folder, ignore=shutil.ignore_patterns("*.pt", "events*"))
    (folder / "identity.json").write_text(json.dumps(description | {"label": label}))
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def rows_of(*folders, baseline=None):
    table = arm_table(collect([Path(folder) for folder in folders], baseline=baseline))
    return {row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows}


def test_runs_that_differ_in_anything_but_the_seed_are_never_averaged():
    for seed in range(2):
        for settings, base in (({}, 80), ({"epochs": 99}, 70), ({"data": "other"}, 60)):
            write_run("a", "none", seed, base + seed, **settings)
            write_run("b", "standard", seed, base + seed + base / 100, **settings)
    rows = rows_of("a", "b")
    assert sorted(row["Accuracy"][:5] for row in rows.values())[::2] == ["60.50", "70.50", "80.50"]
    assert sorted(row["Δ from none"][:5] for row in rows.values())[3:] == [
        "+0.60",
        "+0.70",
        "+0.80",
    ]


def test_only_complete_pairs_are_compared_and_the_rest_is_listed(run):
    for seed, (none, standard) in enumerate([(80, 81), (70, 73), (None, 10)]):
        write_run("out", "none", seed, none, "finished" if none else "failed")
        write_run("out", "standard", seed, standard)
    (write_run("out", "none", 3, 0) / "summary.json").unlink()
    (write_run("out", "none", 4, 0) / "summary.json").write_text("{")
    row = rows_of("out")["standard"]
    assert (row["n"], row["Δ from none"]) == ("3 (2 paired)", "+2.00 [-10.71, +14.71]")
    printed, page = run("report", "out"), Path("out/report.html").read_text()
    for text in (printed, page):
        assert all(word in text for word in ("failed: no memory", "missing:", "unreadable:"))


def test_a_control_without_dropout_gets_its_difference_too(run):
    write_arm("none", 0)
    write_arm("early", -0.5)
    write_arm("none", -5.7, clip_grad_norm=1.0)
    rows = rows_of("out")
    assert rows["none, clip_grad_norm 1"]["Δ from none"] == "-5.70 [-5.70, -5.70]"
    printed = run("report", "out", "baseline=early")
    assert "no arm beats" not in printed and "1 of 2 arms beats early" in printed
    assert "none (clip_grad_norm 1) at -5.20 [-5.45, -4.95] points" in printed


@pytest.mark.parametrize("name", ["early, cutoff 0.3", "early (cutoff 0.3)"])
def test_any_arm_can_be_the_baseline(run, refused, cutoffs, name):
    assert "'early, cutoff 0.3'" in refused("report", "out", "baseline=early")
    rows = rows_of("out", baseline=name)
    changes = [row["Δ from early, cutoff 0.3"][:5] for row in rows.values()]
    assert changes == ["-1.00", "-3.00", "-1.00", "", "-0.70"]


def test_what_changes_along_with_dropout_is_named(run):
    write_arm("none", 0, **{"model.width": 64})
    write_arm("early", 1, **{"model.width": 64})
    assert "also differ" not in run("report", "out")
    write_arm("late", 9, **{"model.width": 256})
    assert "also differ from their baseline in model.width;" in run("report", "out")


def test_a_control_on_other_data_is_not_compared_unasked():
    write_arm("none", 0)
    write_arm("early", 1)
    write_arm("late", 9, data="other")
    assert [row["Δ from none"][:5] for row in rows_of("out").values()] == ["", "+1.00", ""]


def test_a_number_that_is_null_in_some_runs(run):
    for limit in (None, 1.0, 2.0):
        write_run("out", "none", 0, 80, clip_grad_norm=limit)
    assert "none, clip_grad_norm 2" in run("report", "out")


def tuned_study(key, arms):
    """Each arm is (schedule, the learning rate that it chose, its value of `key`, accuracy)."""
    picks = []
    for schedule, lr, value, accuracy in arms:
        settings = {"optimizer.lr": lr, key: value}
        folder = RunFolder(write_run("out", schedule, 0, accuracy, **settings))
        picks.append({"arm": arm_key(folder.description()["identity"]), "validation": [[1, 50]]})
    Manifest({"key": key, "tune_key": "optimizer.lr"}, picks).write(Path("out"))
    return collect([Path("out")])


def test_each_tuned_arm_meets_no_dropout_at_that_arms_own_choice():
    arms = [("none", 1, 0, 80), ("early", 2, 1, 81), ("early", 2, 2, 83)]
    results = tuned_study("schedule.cutoff_epoch", arms)
    assert [row[-1] for row in tuning_table(results).rows] == ["", "+1.00", "+3.00"]


def test_arms_that_chose_other_values_meet_the_baseline_of_their_own_recipe(run):
    arms = [("none", 1, 8, 70), ("none", 2, 16, 80), ("early", 3, 8, 71), ("early", 4, 16, 83)]
    results = tuned_study("batch_size", arms)
    changes = results.changes(results.column).values()
    assert [change.mean for change in changes if change.n] == [1, 3]
    assert "At equal" not in run("report", "out")


def test_runs_from_other_devices_and_versions_are_pointed_out(run):
    for seed in range(2):
        write_run("out", "none", seed, 80)
        folder = write_run("out", "standard", seed, 81)
    assert "alike" not in run("report", "out")
    other = summary(folder) | {"device": "NVIDIA A100"}
    other["versions"]["torch"] = "2.9.0"
    (folder / "summary.json").write_text(json.dumps(other))
    printed = " ".join(run("report", "out").split())
    for text in (printed, *(Path("out", name).read_text() for name in ("report.html", "table.md"))):
        assert "3 with device cpu, torch 2.14.1; 1 with device NVIDIA A100, torch 2.9.0" in text
        assert "1 paired differences" in text
    assert pd.read_csv("out/results.csv")["environment"].nunique() == 2


@pytest.mark.parametrize("place", ["sweep/mine", "sweep/runs/mine", "sweep/more/mine"])
def test_a_run_trained_into_a_sweeps_folder_is_reported(run, unpack_release, place):
    unpack_release(1)
    run("train", *PENGUINS, "schedule=late", f"output_dir={place}")
    run("report", "sweep", "output_dir=report")
    assert pd.read_csv("report/results.csv")["schedule"].value_counts().to_dict() == {
        "none": 2,
        "early": 2,
        "late": 1,
    }


@pytest.mark.parametrize("file", ["epochs.csv", "gradients.csv"])
@pytest.mark.parametrize("cut", ["in a row", "in the last number", "between rows", "all"])
def test_a_truncated_csv_costs_only_its_curve(file, cut):
    folders = [write_run("out", "none", seed, 80) for seed in range(2)]
    text = (folders[0] / file).read_text()
    last_row = text.rindex("\n", 0, -1) + 1
    ends = {"in a row": last_row + 9, "in the last number": -9, "between rows": last_row, "all": 0}
    (folders[0] / file).write_text(text[: ends[cut]])
    results = collect([Path("out")])
    assert results.damaged == [f"damaged, and left out of the curves: {folders[0] / file}"]
    column = {"epochs.csv": "dropout_rate", "gradients.csv": "gde"}[file]
    assert results.arms[0].curve(column).columns.tolist() == [1]
    assert rows_of("out")["none"]["n"] == "2"


@pytest.mark.parametrize("text", ["", "step,layer\n0,a", "step,layer,gde,share\n0,a,0.1x,1"])
def test_a_damaged_table_of_layers_costs_only_its_figure(run, text):
    (write_run("out", "none", 0, 80) / "layers.csv").write_text(text)
    assert "left out of the curves: out/run0/layers.csv" in run("report", "out")
    assert Path("out/gradients.png").exists() and not Path("out/layers.png").exists()


def test_a_users_text_stays_text_and_the_page_stands_alone(run):
    label = "=1+1 <script>$x_$ [red]&|"
    write_run("out", "none", 0, 80, label=label, epochs=1)
    write_run("out", "none", 0, 80, epochs=2)
    assert label in run("report", "out")
    page = Path("out/report.html").read_text()
    assert "<script>" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert f"'{label}" in pd.read_csv("out/results.csv")["model"].tolist()
    assert r"\$x\_\$ {[}red{]}\&" in Path("out/table.tex").read_text()
    assert r"\<script>$x_$ [red]&\|" in Path("out/table.md").read_text()


NOISE = np.array([-0.1, 0.0, 0.1])  # by seed


def write_arm(schedule, gain, **settings):
    """Three seeds, which differ from no dropout by `gain` in accuracy and -gain/100 in loss."""
    for seed, change in enumerate(gain + NOISE * (schedule != "none")):
        folder = write_run("out", schedule, seed, 80 + seed + change, **settings)
        description = json.loads((folder / "identity.json").read_text())
        unused = {"none": ("schedule.c", "dropout."), "standard": ("schedule.c",)}.get(schedule, ())
        identity = {k: v for k, v in description["identity"].items() if not k.startswith(unused)}
        (folder / "identity.json").write_text(json.dumps(description | {"identity": identity}))
        ended = summary(folder) | {"train_loss": 0.5 - change / 100}
        (folder / "summary.json").write_text(json.dumps(ended))
        epochs = pd.read_csv(folder / "epochs.csv")
        epochs["test_accuracy"] = 70 + epochs["epoch"] + seed + change
        epochs.to_csv(folder / "epochs.csv", index=False)


@pytest.fixture
def cutoffs():
    write_arm("none", 0)
    write_arm("standard", -2)
    for cutoff, gain in ((0.03, 0.0), (0.3, 1.0), (1.5, 0.3)):
        write_arm("early", gain, **{"schedule.cutoff_epoch": cutoff})
    return collect([Path("out")])


def test_the_answer_names_only_what_survives_the_correction(cutoffs):
    assert 0.025 < stats.ttest_1samp(0.3 + NOISE, 0).pvalue < 0.05  # of the third among four
    better, worse, caveat = answer(cutoffs)
    assert "1 of 4 arms beats" in better
    assert "early (cutoff 0.3) at +1.00 [+0.75, +1.25] points" in better
    assert "worse: standard input dropout at -2.00 [-2.25, -1.75]" in worse
    assert "learning rate was not tuned" in caveat


def test_the_answer_follows_a_metric_where_lower_is_better(cutoffs):
    metric = replace(cutoffs.metric, higher_is_better=False)
    better, worse, _ = answer(replace(cutoffs, metric=metric))
    assert "(lower is better): standard" in better
    assert "worse: early (cutoff 0.3)" in worse


@pytest.mark.parametrize(
    ("accuracies", "words"),
    [
        ({"none": [80], "early": [90]}, "One seed cannot tell"),
        ({"none": [80, 81], "early": [81, 82]}, "does not differ significantly"),
        ({"early": [80, 81], "late": [83, 84]}, "83.50%. Nothing is tested"),
    ],
)
def test_the_answer_claims_nothing_without_evidence(accuracies, words):
    for schedule, values in accuracies.items():
        for seed, accuracy in enumerate(values):
            write_run("out", schedule, seed, accuracy)
    assert words in answer(collect([Path("out")]))[0]


def test_eighty_columns_hold_the_answer_and_the_change_in_train_loss(cutoffs, capsys, monkeypatch):
    monkeypatch.setattr(console, "width", 80)
    show(cutoffs)
    lines = capsys.readouterr().out.strip().splitlines()
    assert lines[0].startswith("After Holm's correction")
    assert max(map(len, lines)) <= 80
    [row] = [line for line in lines if line.startswith("early, cutoff 0.3 ")]
    assert "+1.00 ±0.25" in row
    assert "-0.0100 ±0.0025" in row


def test_a_table_that_is_too_wide_keeps_every_interval_whole(capsys, monkeypatch):
    monkeypatch.setattr(console, "width", 80)
    intervals = [f"+{n}.00 [-10.00, +10.00]" for n in range(7)]
    show_table(["Arm", *"abcdefg"], [["a long name " * 5, *intervals]])
    printed = capsys.readouterr().out
    assert all(interval in printed for interval in intervals)
    assert printed.count("name") == 5


def test_the_cutoff_figure_has_our_gains_and_the_papers(cutoffs):
    figure = paper.draw_cutoffs(cutoffs).figure
    _, ours, theirs = figure.axes[0].get_lines()
    np.testing.assert_allclose(ours.get_xydata(), [[0.01, 0], [0.1, 1], [0.5, 0.3]], atol=1e-9)
    np.testing.assert_allclose(theirs.get_xydata()[3], [50 / 600, 76.70 - 76.29])
    assert "ImageNet" in figure.legends[0].get_texts()[1].get_text()
    assert paper.draw_cutoffs(replace(cutoffs, metric=replace(cutoffs.metric, name="mse"))) is None


def test_the_papers_gde_has_the_areas_that_the_paper_reports():
    areas = [100 * sum(paper.PAPER_GDE[name][1:15]) for name in ("none", "standard")]
    assert areas == pytest.approx([156.6, 135.3], abs=0.1)


@pytest.mark.parametrize(("steps", "scale"), [([0, 50, 100], "linear"), ([0, 10, 100], "symlog")])
def test_gde_is_drawn_beside_the_papers_by_step(cutoffs, steps, scale):
    for run in cutoffs.runs:
        run.curves["gde"] = pd.Series([0.4, 0.3, 0.2], steps)
    theirs, ours = paper.draw_gde(cutoffs).figure.axes
    assert theirs.get_lines()[1].get_xydata()[1].tolist() == [200, 0.1698]
    assert ours.get_lines()[0].get_xdata().tolist() == steps
    assert theirs.get_xscale() == ours.get_xscale() == scale


def test_even_steps_are_drawn_to_the_end_of_the_longest_arm(cutoffs):
    for arm in cutoffs.arms:
        last = 200 if arm.schedule == "standard" else 100
        for run in arm.finished.values():
            run.curves["gde"] = pd.Series(0.3, range(0, last + 1, 50))
    axes = draw_gradients(cutoffs).figure.axes[0]
    assert axes.get_xscale() == "linear" and axes.get_xlim()[1] > 200


def test_many_curves_are_drawn_as_differences_from_no_dropout(cutoffs):
    lines = {line.get_label(): line for line in draw_training(cutoffs).figure.axes[0].get_lines()}
    for name, gain in (("standard", -2), ("early, cutoff 0.3", 1)):
        np.testing.assert_allclose(lines[name].get_ydata(), gain)


def test_the_gradient_figure_has_one_arm_of_each_schedule_and_the_page_explains_it(run, cutoffs):
    drawing = draw_gradients(cutoffs)
    labels = [line.get_label() for line in drawing.figure.axes[0].get_lines()]
    assert labels == ["none", "standard", "early, cutoff 0.3"]
    run("report", "out")
    page = " ".join(Path("out/report.html").read_text().split())
    assert "sweep study=gradients" in page and "gradient direction variance (GDV) is" in page


def test_two_schedules_have_two_colours_and_bars_side_by_side():
    write_arm("none", 0)
    for schedule in ("early", "late"):
        for cutoff in (0.5, 1, 2):
            write_arm(schedule, 1, **{"schedule.cutoff_epoch": cutoff})
    results = collect([Path("out")])
    early, late = (bars[0] for bars in draw_comparison(results).figure.axes[0].containers)
    assert (early.get_xdata() < late.get_xdata()).all()
    lines = draw_training(results).figure.axes[0].get_lines()[:6]
    is_blue = [line.get_color()[2] > line.get_color()[1] for line in lines]
    assert is_blue == [True] * 3 + [False] * 3


def test_the_parts_of_gde_are_means_over_the_first_sixth_of_the_steps(cutoffs):
    old = replace(cutoffs, study={"probe_points": 2})  # as version 0.1.0 wrote them
    assert {row[0].partition(":")[0] for row in gde_parts_table(old).rows} == {"GDE"}
    assert len(draw_gde_parts(old).figure.axes) == 1
    assert len(paper.draw_gde(old).figure.axes) == 2

    for slope, arm in enumerate(old.arms[:2], start=1):
        for seed, run in arm.finished.items():
            run.curves["whole_set_norm"] = slope * (run.curves["gde"].index.to_series() + seed)
    rows = {name: cells for name, *cells in gde_parts_table(old).rows}
    low, high = stats.ttest_1samp([2, 3, 4], 0).confidence_interval()  # steps 0 to 4 of 24
    assert rows["Norm: none"] == ["3", f"3.000 [{low:.3f}, {high:.3f}]", ""]
    assert rows["Norm: standard"][2] == f"+3.000 [{low:+.3f}, {high:+.3f}]"


def heat_map_cells():
    axes = draw_heat_map(collect([Path("out")])).figure.axes[0]
    return {text.get_position(): text.get_text() for text in axes.texts}


def test_two_keys_give_a_heat_map_that_marks_the_significant_cells():
    for cutoff, rate, gain in ((1, 0.1, 0.3), (2, 0.2, -1)):
        write_arm("early", gain, **{"schedule.cutoff_epoch": cutoff, "dropout.rate": rate})
    assert draw_heat_map(collect([Path("out")])) is None  # one key follows the other
    for cutoff, rate, gain in ((2, 0.1, 2), (1, 0.2, 0.1)):
        write_arm("early", gain, **{"schedule.cutoff_epoch": cutoff, "dropout.rate": rate})
    assert heat_map_cells()[1.5, 0.5] == "83.00"
    write_arm("none", 0)
    assert heat_map_cells() == {
        (0.5, 0.5): "+0.30",
        (1.5, 0.5): "+2.00*",
        (0.5, 1.5): "+0.10",
        (1.5, 1.5): "-1.00*",
    }


def test_an_arm_in_which_every_run_diverged_keeps_its_cell(run):
    write_arm("none", 0)
    for cutoff, rate in ((1, 0.1), (1, 0.2), (2, 0.1)):
        write_arm("early", 1, **{"schedule.cutoff_epoch": cutoff, "dropout.rate": rate})
    write_run(
        "out", "early", 0, None, "diverged", **{"schedule.cutoff_epoch": 2, "dropout.rate": 0.2}
    )
    assert heat_map_cells()[1.5, 1.5] == "diverged"
    assert "1 runs did not finish" in run("report", "out")


def test_tensorboard_gets_a_run_for_each_arm_and_loses_it_with_its_data(run, cutoffs):
    assert "--logdir out/tensorboard" in run("report", "out")
    names = {path.name for path in Path("out/tensorboard").iterdir()}
    assert names == {"report", *(arm.name for arm in cutoffs.arms)}
    report = EventAccumulator("out/tensorboard/report").Reload()
    assert "figures/paper_cutoff" in report.Tags()["images"]
    [text] = report.Tensors("report/text_summary")[0].tensor_proto.string_val
    assert b"| standard | 3 | 79.00 |" in text
    layout = report.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    [series] = Layout.FromString(layout).category[0].chart[0].margin.series
    arm = EventAccumulator("out/tensorboard/none").Reload()
    last = [arm.Scalars(tag)[-1] for tag in (series.value, series.lower, series.upper)]
    interval = stats.ttest_1samp([73, 74, 75], 0).confidence_interval()
    assert [event.value for event in last] == pytest.approx([74, *interval])
    assert last[0].step == 24

    Path("out/tensorboard/none/notes.txt").write_text("mine")
    for folder in sorted(Path("out").glob("run*"))[1:]:
        shutil.rmtree(folder)
    run("report", "out")
    assert [path.name for path in Path("out/tensorboard").rglob("*")] == ["none", "notes.txt"]
