"""diagnose() on the user's own function."""

import json
import pickle
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from torch import nn

from early_late import Trial, diagnose
from early_late.cli import from_python


@pytest.fixture
def no_report(monkeypatch):
    """Saves the time that a figure takes."""
    monkeypatch.setattr(from_python, "write_report", lambda *_: SimpleNamespace(html=""))


def made_up(trial, examples=40):
    effect = {"none": 0, "standard": -3, "early": 2}[trial.schedule]
    rng = np.random.default_rng([trial.seed, effect + 3, len(trial.split)])
    return effect - abs(np.log(trial.lr_factor / 3)) + rng.normal(0, 0.3, examples)


def stepping(trial, steps=40, **options):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.1), nn.Dropout(0.1))
    scheduler = trial.scheduler(model, total_steps=40, **options)
    for _ in range(steps):
        model(torch.ones(2, 3))
        scheduler.step()
    return made_up(trial)


def test_a_verdict_and_its_report(run, capsys):
    verdict = diagnose(made_up, higher_is_better=True, output_dir="out")
    assert (verdict.regime, verdict.schedule, verdict.lr_factor) == ("underfitting", "early", 3)
    assert verdict.measurable_gain and verdict.covers_examples
    assert capsys.readouterr().out.count("-seed") == verdict.runs
    assert verdict.text[0] in verdict._repr_html_() and "<img" in verdict._repr_html_()
    assert json.loads(Path("out/verdict.json").read_text())["text"] == verdict.text
    table = pd.read_csv("out/results.csv")
    means = table.query("evaluate_on == 'test' and lr_factor == 3").groupby("schedule")["score"]
    assert verdict.gain.mean == pytest.approx(means.mean()["early"] - means.mean()["none"])
    assert len(table) == verdict.runs
    page = Path("out/report.html").read_text()
    assert page.index(verdict.text[0]) < page.index("<img")
    Path("out/report.html").unlink()
    run("report", "out")
    assert Path("out/report.html").read_text() == page


@pytest.mark.usefixtures("no_report")
def test_with_one_number_it_says_what_the_intervals_leave_out():
    verdict = diagnose(lambda t: torch.tensor(made_up(t)).mean(), higher_is_better=True)
    assert not verdict.covers_examples
    assert "over seeds only" in verdict.text[-1]


@pytest.mark.usefixtures("no_report")
def test_it_resumes_after_one_stored_trial_of_each_split_has_repeated():
    calls = []

    def train(trial):
        calls.append(trial)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return made_up(trial)

    with pytest.raises(KeyboardInterrupt):
        diagnose(train, higher_is_better=True)
    verdict = diagnose(train, higher_is_better=True)
    assert len(calls) == verdict.runs + 2  # the interrupted one, and the check
    assert verdict == diagnose(made_up, higher_is_better=True)
    calls.clear()
    assert diagnose(train, higher_is_better=True) == verdict
    assert {(t.split, t.schedule) for t in calls} == {("validation", "early"), ("test", "early")}


@pytest.mark.parametrize(
    "is_edited",
    [lambda t: True, lambda t: t.split == "test", lambda t: t.schedule == "early"],
    ids=["all", "the test data", "the early schedule"],
)
def test_after_an_edit_no_score_is_reused_and_none_is_lost(is_edited):
    def train(trial):
        return made_up(trial) + (float(Path("bonus.txt").read_text()) if is_edited(trial) else 0)

    options = {"higher_is_better": True, "max_runs": 12, "output_dir": "out"}
    Path("bonus.txt").write_text("0")
    diagnose(train, **options)
    files = [*Path("out").glob("*/*/scores.npy"), Path("out/report.html")]
    before = [file.read_bytes() for file in files]
    assert len(files) > 10
    Path("bonus.txt").write_text("0.5")
    assert diagnose(train, **options) == diagnose(train, **options | {"output_dir": "new"})
    moved = [Path("out/earlier_reports/1", file.relative_to("out")) for file in files]
    assert [file.read_bytes() for file in moved] == before


@pytest.mark.usefixtures("no_report")
def test_with_resume_training_that_does_not_repeat_is_not_checked():
    calls = []

    def train(trial):
        calls.append(trial)
        return made_up(trial) + len(calls) * 1e-3

    first = diagnose(train, higher_is_better=True)
    assert diagnose(train, higher_is_better=True, resume=True) == first
    assert len(calls) == first.runs
    assert diagnose(train, higher_is_better=True) != first


@pytest.mark.usefixtures("no_report")
def test_a_trial_that_is_handed_to_another_process_counts_as_read():
    verdict = diagnose(lambda t: made_up(pickle.loads(pickle.dumps(t))), higher_is_better=True)
    assert verdict.regime == "underfitting"


@pytest.mark.usefixtures("no_report")
@pytest.mark.filterwarnings("error:These still drop")
def test_the_verdict_names_what_stayed_on_also_from_stored_scores():
    for resume in (False, True):
        train = partial(stepping, include="2")
        verdict = diagnose(train, higher_is_better=True, max_runs=10, resume=resume)
        assert verdict.text[-1].endswith("also without dropout: 1.")


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("fate", [np.nan, 1e200, ValueError("Input contains NaN.")])
def test_a_trial_that_diverges_is_survived(fate):
    def train(trial):
        if trial.lr_factor < 2:
            return made_up(trial)
        if isinstance(fate, Exception):
            raise fate
        return fate

    assert diagnose(train, higher_is_better=True).lr_factor == 1


@pytest.mark.parametrize(
    ("train", "options", "message"),
    [
        (lambda trial: None, {}, "returned a NoneType"),
        (lambda trial: {"loss": 1}, {}, "returned a dict"),
        (lambda trial: np.ones((40, 2)), {}, r"shape \(40, 2\)"),
        (lambda trial: made_up(trial, round(120 * trial.lr_factor)), {}, "the same examples"),
        (lambda trial: (np.ones(40), [1, 2]), {}, "one group for each score"),
        (lambda trial: int("bug"), {}, "invalid literal"),
        (lambda trial: trial.scheduler(nn.Linear(2, 2), 9), {}, "nothing to schedule"),
        (lambda trial: print(trial) or np.ones(40), {}, "never read trial.split"),
        (lambda trial: np.ones(40) * len(trial.split), {}, "never read trial.lr_factor"),
        (partial(stepping, steps=4), {}, "ended at step 4 of total_steps=40"),
        (partial(stepping, steps=160), {}, "ended at step 160 of total_steps=40"),
        (made_up, {"rate": 0}, "above 0"),
        (made_up, {"kind": "other"}, "kind must be one of"),
        (made_up, {"max_runs": 3}, "too few"),
        (made_up, {"cutoff_shares": (0.5, 2)}, "between 0 and 1"),
    ],
)
def test_what_cannot_work_is_refused(train, options, message):
    with pytest.raises(ValueError, match=message):
        diagnose(train, higher_is_better=True, **options)


def test_six_examples_get_no_verdict_after_one_trial(capsys):
    verdict = diagnose(partial(made_up, examples=6), higher_is_better=True, output_dir="out")
    assert verdict.regime is None
    assert "validation split has 6 examples" in Path("out/report.html").read_text()


@pytest.mark.usefixtures("no_report")
def test_copies_within_a_group_do_not_narrow_the_interval():
    def in_groups(trial, groups=40):
        return made_up(trial, groups).repeat(5), [
            f"patient {n:02}" for n in range(groups) for _ in "12345"
        ]

    plain = diagnose(made_up, higher_is_better=True, output_dir="plain")
    grouped = diagnose(in_groups, higher_is_better=True, output_dir="grouped")
    assert grouped.text == plain.text
    few = diagnose(partial(in_groups, groups=20), higher_is_better=True, output_dir="few")
    assert few.regime is None


class Shared(nn.Module):
    """One dropout layer, which is made last and used throughout."""

    def __init__(self):
        super().__init__()
        self.layers, self.dropout = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), nn.Dropout()

    def forward(self, x):
        for layer in self.layers:
            x = layer(self.dropout(x))
        return x


def mlp(hidden):
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(hidden)), nn.Dropout(), nn.Linear(3, 3))


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(
    ("build", "head_only"),
    [
        (partial(mlp, 2), True),
        (partial(timm.create_model, "test_resnet"), True),
        (partial(mlp, 1), False),
        (Shared, False),
    ],
)
def test_dropout_that_reaches_only_the_head_gets_no_verdict(build, head_only):
    def train(trial):
        model = build()
        scheduler = trial.scheduler(model, total_steps=3)
        for _ in range(3):
            model(torch.ones(2, 3, 3, 3))
            scheduler.step()
        return made_up(trial)

    verdict = diagnose(train, higher_is_better=True, max_runs=10)
    assert ("only the model's head" in verdict.text[0]) == head_only


@pytest.mark.parametrize("schedule", ["none", "standard", "early", "late"])
def test_the_rate_for_other_frameworks_is_the_schedulers(schedule):
    trial = Trial(0, "test", 1, schedule, 0.2, 0.25)
    scheduler = trial.scheduler(mlp(1), total_steps=12)
    for step in range(12):
        assert trial.rate_at(step, total_steps=12) == scheduler.rate
        scheduler.step()
    assert (trial.rate_at(2, 12) > 0, trial.rate_at(3, 12) > 0) == {
        "standard": (True, True),
        "late": (False, True),
    }.get(schedule, (False, False))
