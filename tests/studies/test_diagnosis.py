"""The real procedure, with made-up scores in the place of training."""

import math
import re
import runpy

import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from early_late.base.errors import UserError
from early_late.config.schema import DiagnoseConfig
from early_late.studies.diagnosis import Diagnosis
from early_late.studies.sentences import Wording
from early_late.studies.trials import Setting, Trials
from early_late.studies.verdict import conclude
from early_late.tasks.classification import ACCURACY
from early_late.tasks.metric import LOSS

SCRIPT = runpy.run_path(str(ROOT / "scripts/simulate_diagnosis.py"))
Truth, simulate = SCRIPT["Truth"], SCRIPT["simulate"]


def share_of_claims(truth, count):
    return np.mean([simulate(truth, seed).measurable_gain for seed in range(count)])


@pytest.mark.parametrize(
    "truth", [Truth(), Truth(tuning=0.2), Truth(standard=4, gain=4), Truth(standard=4, tuning=0)]
)
def test_a_clear_regime_takes_45_runs_at_most(truth):
    verdicts = [simulate(truth, seed) for seed in range(100)]
    assert {v.regime for v in verdicts} == {"overfitting" if truth.standard > 0 else "underfitting"}
    assert max(verdict.runs for verdict in verdicts) <= 45


@pytest.mark.parametrize(
    "truth", [Truth(standard=0), Truth(examples=50, luck=1), Truth(makes_up_for_lr=True)]
)
def test_without_a_true_effect_a_gain_is_claimed_at_most_five_times_in_a_hundred(truth):
    assert share_of_claims(truth, 500) <= 0.05


@pytest.mark.parametrize("dependence", [{"group_size": 20}, {"window": 10}])
def test_examples_that_depend_on_each_other_must_be_averaged(dependence):
    assert share_of_claims(Truth(examples=600, luck=1, **dependence), 200) <= 0.05
    assert share_of_claims(Truth(examples=600, luck=1, averages=False, **dependence), 100) > 0.05


@pytest.mark.parametrize("standard", [-6, 0, 2])
def test_a_gain_of_twice_the_spread_is_found_four_times_in_five(standard):
    assert share_of_claims(Truth(gain=2, standard=standard), 100) >= 0.8


def test_the_gain_that_it_calls_detectable_is_found_about_four_times_in_five():
    size = np.mean([simulate(Truth(), seed).detectable_gain for seed in range(100)])
    only_that = DiagnoseConfig(cutoff_shares=[1 / 2], rate_factors=[2])
    found = [simulate(Truth(gain=size), seed, only_that).measurable_gain for seed in range(200)]
    assert 0.7 < np.mean(found) < 0.9


def diagnosed(score, metric=ACCURACY, trivial=None, noise=0.05, **options):
    """`score` takes a request, and gives its true score or None. Returns what was asked for too."""
    rng, asked = np.random.default_rng(0), []

    def train(requests, title):
        asked.extend(requests)
        scores = map(score, requests)
        return [None if s is None else np.atleast_1d(s + rng.normal(0, noise)) for s in scores]

    config, trials = DiagnoseConfig(**options), Trials(train, metric)
    findings = Diagnosis(trials, config, 0.1, 7, trivial).run()
    return conclude(findings, trials, Wording(metric, "dropout", config.tunes_lr)), asked


def scoring(best_lr=1, **effects):
    def score(request):
        setting = request.setting
        return 80 - abs(math.log(setting.lr_factor / best_lr)) + effects.get(setting.schedule, 0)

    return score


@pytest.mark.parametrize("best_lr", [1 / 27, 1, 27])
def test_tuning_goes_on_while_the_best_lies_at_an_edge(best_lr):
    verdict, asked = diagnosed(scoring(best_lr, standard=-2))
    assert verdict.lr_factor == pytest.approx(best_lr)
    factors = {request.setting.lr_factor for request in asked}
    assert min(factors) < verdict.lr_factor < max(factors)
    assert {r.setting.lr_factor for r in asked if r.setting.rate} == {verdict.lr_factor}
    if best_lr != 1:
        assert verdict.lr_gain.mean == pytest.approx(math.log(27), abs=0.1)
        assert verdict.lr_does_as_well


def test_the_luck_of_the_test_split_chooses_no_learning_rate():
    def score(request):  # on test data, the runner-up is ahead by far less than its spread
        if request.split == "test" and request.setting.lr_factor != 1:
            return 80.1 + (-1) ** request.seed
        return scoring(standard=-2, early=-1)(request)

    verdict, _ = diagnosed(score)
    assert any(arm.gain and arm.gain.mean > 0 for arm in verdict.arms)
    assert verdict.setting == Setting()


def test_a_search_that_ends_at_an_edge_says_so():
    assert "at an edge" in diagnosed(scoring(1e6, standard=-2))[0].text[1]


def test_tuning_can_be_turned_off():
    verdict, asked = diagnosed(scoring(3, standard=-2, early=1), lr_factors=[])
    assert {request.setting.lr_factor for request in asked} == {1}
    assert "gain over no dropout" in verdict.text[0]


def test_the_test_split_is_seen_last_and_on_fresh_seeds():
    _, asked = diagnosed(scoring(3, standard=1, late=2))
    splits = [request.split for request in asked]
    assert splits == sorted(splits, reverse=True)
    assert len(set(asked)) == len(asked)
    assert all((request.seed >= 1007) == (request.split == "test") for request in asked)


@given(st.integers(10, 60), st.sampled_from([-6, 0, 3]), st.integers(2, 12), st.integers(0, 99))
def test_max_runs_is_never_passed(max_runs, standard, seeds, seed):
    options = DiagnoseConfig(max_runs=max_runs, seeds=seeds)
    verdict = simulate(Truth(standard=standard, tuning=0.3), seed, options)
    assert verdict.runs <= max_runs
    assert verdict.detectable_gain > 0


def test_a_cap_is_named_or_refused():
    assert "max_runs" in diagnosed(scoring(standard=-2), max_runs=20)[0].text[-1]
    assert "max_runs" not in diagnosed(scoring(standard=-2), max_runs=100)[0].text[-1]
    with pytest.raises(UserError, match="needs 10"):
        diagnosed(scoring(), max_runs=9)


@pytest.mark.parametrize(
    ("late", "schedules", "words"),
    [
        (0, {"standard"}, "Late is worse"),
        (2, {"late"}, "Late is better"),
        (1, {"late", "standard"}, "are tied"),
    ],
)
def test_late_dropout_has_to_beat_standard(late, schedules, words):
    def score(request):  # late dropout does a little better on one seed, and worse on the next
        return scoring(standard=1, late=late + 0.1 * (-1) ** request.seed)(request)

    verdict, _ = diagnosed(score, noise=0.01)
    assert (verdict.regime, verdict.measurable_gain) == ("overfitting", True)
    assert verdict.schedule in schedules
    assert words in " ".join(verdict.text)


def test_where_lower_is_better_the_words_keep_the_metrics_sign():
    verdict, _ = diagnosed(lambda request: -scoring(3, standard=-2, early=1)(request), LOSS)
    assert (verdict.regime, verdict.schedule, verdict.lr_factor) == ("underfitting", "early", 3)
    assert verdict.gain.mean == pytest.approx(1, abs=0.1)
    assert f"by {-verdict.gain.mean:+.4f} [" in verdict.text[3]


def test_a_setting_that_diverges_is_never_recommended():
    def score(request):
        if request.setting.lr_factor > 0.2:
            return None
        if request.setting.schedule == "early" and request.seed == 1009:
            return None
        return scoring(standard=-2, early=1)(request)

    verdict, _ = diagnosed(score)
    assert (verdict.schedule, verdict.lr_factor) == ("none", pytest.approx(1 / 9))
    assert "then diverged" in verdict.text[3]


@pytest.mark.parametrize(
    ("score", "options", "reason"),
    [
        (lambda request: None, {}, "diverged at every learning rate"),
        (lambda r: None if r.setting.rate else 80, {}, "too many runs"),
        (lambda request: 80, {"noise": 0}, "every seed scores exactly 80.00%"),
        (lambda request: request.seed, {"noise": 0}, "leaves every seed's accuracy as it is"),
        (scoring(), {"trivial": ("majority class", 81)}, "learned nothing"),
    ],
)
def test_no_verdict_gives_a_reason_and_no_interval(score, options, reason):
    verdict, asked = diagnosed(score, **options)
    assert (verdict.regime, verdict.measurable_gain, verdict.gain) == (None, False, None)
    assert reason in verdict.no_verdict
    assert len(verdict.text) == 2
    assert len(asked) <= 12


def test_a_model_that_beats_the_trivial_predictor_only_with_dropout_gets_a_verdict():
    verdict, _ = diagnosed(scoring(standard=3), trivial=("majority class", 81))
    assert verdict.schedule == "standard"


def test_a_tiny_interval_is_not_rounded_to_zero():
    verdict, _ = diagnosed(scoring(standard=-2), noise=1e-4)
    assert "+0.00 [" not in " ".join(verdict.text)
    size = re.search(r"A true gain of (\S+)", verdict.text[3])[1]
    assert float(size) == pytest.approx(verdict.detectable_gain, rel=0.05)
