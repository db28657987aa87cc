"""The report, on folders whose numbers we chose."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
from helpers import ROOT

from early_late.results.collect import collect
from early_late.results.tables import arm_table, tuning_table
from early_late.runs.folder import RunFolder
from early_late.runs.identity import arm_key

FIXTURE = ROOT / "tests/fixtures/format_1"


def write_run(parent, schedule, seed, accuracy, status="finished", label="mlp", **settings):
    description, summary = (
        json.loads((FIXTURE / f"{n}.json").read_text()) for n in ("identity", "summary")
    )
    description["identity"] |= {"schedule.name": schedule, "seed": seed} | settings
    summary |= {"status": status, "test_accuracy": accuracy, "error": "no memory"}
    folder = Path(parent, f"run{len(list(Path().glob('*/*')))}")
    folder.mkdir(parents=True)
    (folder / "identity.json").write_text(json.dumps(description | {"label": label}))
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def rows_of(*folders):
    table = arm_table(collect([Path(folder) for folder in folders]))
    return {row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows}


def test_runs_that_differ_in_anything_but_the_seed_are_never_averaged():
    for seed in range(2):
        for settings, base in (({}, 80), ({"epochs": 99}, 70), ({"data": "other"}, 60)):
            write_run("a", "none", seed, base + seed, **settings)
            write_run("b", "standard", seed, base + seed + base / 100, **settings)
    rows = rows_of("a", "b")
    assert sorted(row["Accuracy"] for row in rows.values())[::2] == ["60.50", "70.50", "80.50"]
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


def test_a_number_that_is_null_in_some_runs(run):
    for limit in (None, 1.0, 2.0):
        write_run("out", "none", 0, 80, clip_grad_norm=limit)
    assert "none, clip_grad_norm 2" in run("report", "out")


def test_each_tuned_arm_meets_no_dropout_at_that_arms_own_choice():
    picks = []
    for schedule, lr, cutoff, accuracy in (
        ("none", 1, 0, 80),
        ("early", 2, 1, 81),
        ("early", 2, 2, 83),
    ):
        settings = {"optimizer.lr": lr, "schedule.cutoff_epoch": cutoff}
        folder = RunFolder(write_run("out", schedule, 0, accuracy, **settings))
        picks.append(
            {"arm": arm_key(folder.description()["identity"]), "validation_accuracy": [[1, 50]]}
        )
    results = replace(collect([Path("out")]), picks=picks, study={"tune_key": "optimizer.lr"})
    assert [row[-1] for row in tuning_table(results).rows] == ["", "+1.00", "+3.00"]


def test_a_users_own_table_is_not_replaced(refused):
    write_run("out", "none", 0, 80)
    Path("out/results.csv").write_text("mine")
    assert "output_dir" in refused("report", "out")
    assert Path("out/results.csv").read_text() == "mine"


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
