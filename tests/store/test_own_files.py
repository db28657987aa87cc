"""We replace only what we can prove that we wrote, and nothing of ours outlives its data."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import PENGUINS, StopAfter, prepared, train_in

from early_late.base.errors import Stopped
from early_late.store.outputs import Outputs

SWEEP = ["sweep", *PENGUINS, "study.seeds=2", "output_dir=out"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize("name", ["report.html", "results.csv", "table.tex", "curves.png"])
def test_a_report_never_replaces_a_users_file(run, refused, name):
    run("train", *PENGUINS, "output_dir=project/run")
    Path("project", name).write_text("mine")
    Path("project/report.html").write_text("mine")
    before = contents("project")
    assert name in refused("report", "project", "output_dir=project")
    assert contents("project") == before


def test_a_report_goes_elsewhere_once_the_user_has_edited_it(run):
    run("train", *PENGUINS, "output_dir=project/run")
    for _ in range(2):
        assert "Report: project/report.html" in run("report", "project")
    Path("project/table.tex").write_text("edited")
    before = contents("project")
    assert "Report: outputs/report-" in run("report", "project")
    assert contents("project") == before


def test_prune_replaces_its_own_table_only(run, refused):
    run("train", *PENGUINS, "output_dir=run")
    for draws in (2, 3):
        run("prune", "run", f"draws={draws}", "output_dir=out")
    Path("out/prune.csv").write_text("mine")
    assert "prune.csv" in refused("prune", "run", "output_dir=out")
    assert Path("out/prune.csv").read_text() == "mine"


def test_outdated_files_go_unless_they_were_edited(tmp_path):
    outputs = Outputs(tmp_path, "report")
    outputs.write({"kept": b"1", "outdated": b"1", "edited": b"1"})
    Path("edited").write_text("mine")
    outputs.write({"kept": b"2"})
    assert {p.name: p.read_text() for p in tmp_path.glob("[!.]*")} == {
        "kept": "2",
        "edited": "mine",
    }


@pytest.mark.usefixtures("no_launcher")
def test_a_rerun_spares_an_edited_table(run, refused):
    run(*SWEEP, "study.values=[1]")
    Path("out/table.md").write_text("edited")
    assert "table.md" in refused(*SWEEP, "study.values=[2]")


@pytest.mark.usefixtures("no_launcher")
def test_a_verdict_never_stands_above_other_arms(run, monkeypatch):
    command = ["diagnose", *PENGUINS, "diagnose.search_seeds=1", "diagnose.lr_factors=[]"]
    command += ["diagnose.rate_factors=[1]", "diagnose.cutoff_shares=[0.5]", "output_dir=out"]
    command += ["task.metric=loss"]
    run(*command, "diagnose.seeds=2")
    opening = json.loads(Path("out/verdict.json").read_text())["text"][0]
    assert opening in Path("out/report.html").read_text()

    run("train", *PENGUINS, "schedule=increasing", "output_dir=out/mine")
    run("report", "out")
    assert opening not in Path("out/report.html").read_text()
    shutil.rmtree("out/mine")

    def stop_before_confirming(runs, launcher, title):
        if title.startswith("Confirming"):
            raise Stopped(2)
        for each in runs:
            train_in(each.folder.path.parent, [each])

    monkeypatch.setattr("early_late.studies.trainer_recipe.train_all", stop_before_confirming)
    run(*command, "diagnose.seeds=3", code=130)
    assert {path.name for path in Path("out").glob("[!.]*")} == {"runs", "tuning", "sweep.json"}


def test_a_resume_keeps_other_programs_files():
    run = prepared(*PENGUINS)
    with pytest.raises(Stopped):
        train_in("runs", [run], stop=StopAfter(10))
    theirs = [run.folder.path / name for name in ("events.out.tfevents.1.host.2", ".my.partial")]
    for path in theirs:
        path.write_text("mine")
    train_in("runs", [run])
    assert [path.read_text() for path in theirs] == ["mine", "mine"]
