"""A diagnosis's findings in words."""

import math
from dataclasses import dataclass

from early_late.studies.diagnosis import Findings
from early_late.studies.statistics import Difference
from early_late.studies.trials import Setting
from early_late.tasks.metric import Metric

REGIMES = {
    "overfitting": "The model overfits",
    "underfitting": "The model underfits",
    "unclear": "The regime is unclear",
}
KINDS = {"stochastic_depth": "stochastic depth", "input": "input dropout"}


@dataclass
class Wording:
    metric: Metric
    kind: str
    tunes_lr: bool
    lr: float | None = None  # the user's own, where we know it

    def paragraphs(
        self, findings: Findings, tested: Setting, best: Setting, runs: int, covers_examples: bool
    ) -> list[str]:
        """The answer comes first, then what it rests on."""
        baseline = "a tuned learning rate" if self.tunes_lr else "no dropout"
        if best.schedule == "none":
            # Unless the model underfits, more schedules were tried than one.
            is_one = findings.regime == "underfitting"
            tried = f"{findings.schedules[0]} {self._kind}" if is_one else self._kind
            answer = f"{tried} gives no measurable gain over {baseline}."
        elif _is_tie(findings.over_standard):
            answer = f"{self._kind} gives a measurable gain over {baseline}; "
            answer += (
                f"{findings.schedules[0]} and standard are tied, as far as these runs can tell."
            )
        else:
            answer = f"{best.schedule} {self._kind} gives a measurable gain over {baseline}."
        advice = f"Train with {self._dropout(best)}, at {self._learning_rate(best)}."
        opening = f"{REGIMES[str(findings.regime)]}. {answer[0].upper()}{answer[1:]} {advice}"

        standard = f"standard {self._kind} {self._changes(findings.standard_on_validation)}"
        return [
            opening,
            f"Tuning: {self._tuning(findings)}",
            f"Regime: on validation data, {standard}.",
            f"Dropout: {self._confirmation(findings, tested, best)}",
            self._method(findings, runs, covers_examples),
        ]

    def arm(self, setting: Setting) -> str:
        """A short name, for tables and figures."""
        words = [setting.schedule, f"rate {setting.rate:g}"] if setting.rate else ["no dropout"]
        if setting.cutoff_share:
            words.append(f"cutoff {_percent(setting.cutoff_share)}")
        if self.tunes_lr:
            words.append(f"lr {spell_lr(setting.lr_factor, self.lr)}")
        return ", ".join(words)

    def _dropout(self, setting: Setting) -> str:
        if setting.schedule == "none":
            return "no dropout"
        details = f"rate {setting.rate:g}"
        if setting.cutoff_share:
            when = {"early": "for", "late": "after"}.get(setting.schedule, "with its cutoff after")
            details += f", {when} the first {_percent(setting.cutoff_share)} of the steps"
        return f"{setting.schedule} {self._kind} ({details})"

    def _tuning(self, findings: Findings) -> str:
        if not self.tunes_lr:
            return "it is turned off, so a better learning rate may give what dropout gives."
        if findings.baseline == Setting():
            text = "on validation data, no other value did better than your own learning rate."
            for other, gain in findings.gains.items():
                if other.schedule == "none" and gain:
                    text += f" On test data, {self._learning_rate(other)} {self._changes(gain)}."
        else:
            text = f"{self._learning_rate(findings.baseline)} did best on validation data. "
            if Setting() not in findings.gains:
                text += "No runs were left to measure that on test data."
            elif own := findings.gains[Setting()]:
                text += f"On test data and {own.n} fresh seeds, that alone {self._changes(-own)}."
            else:
                text += "On test data, runs diverged, and the two cannot be compared."
        if findings.lr_at_edge:
            text += " The search ended at an edge, so a value beyond it may do better still."
        return text

    def _confirmation(self, findings: Findings, tested: Setting, best: Setting) -> str:
        gain = findings.gains[tested]
        if gain is None:
            return f"{self._dropout(tested)} did best on validation data, but then diverged."
        text = [
            f"on test data and {gain.n} fresh seeds, {self._dropout(tested)} {self._changes(gain)}."
        ]
        if gain.is_gain and best.schedule == "none":
            text.append("But another learning rate did as well without it.")
        if lead := findings.over_standard:
            name = findings.schedules[0]
            if not _is_tie(lead):
                verb = "is better" if lead.is_gain else "is worse"
                text.append(f"{name.capitalize()} {verb} than standard.")
            text.append(f"Against standard {self._kind}, {name} {self._changes(lead)}.")
        size = f"{gain.detectable:{digits_for(gain, self.metric)}}{_unit(self.metric)}"
        text.append(f"A true gain of {size} would pass this test about four times in five.")
        return " ".join(text)

    def _method(self, findings: Findings, runs: int, covers_examples: bool) -> str:
        text = [f"This took {runs} runs."]
        if findings.baseline_diverged:
            text.append("The baseline diverged on some seeds, which are left out.")
        if findings.capped:
            text.append("It would have used more, but for max_runs.")
        if covers_examples:
            text.append("Brackets are 95% intervals over seeds and held-out examples together.")
        else:
            text.append(
                "Brackets are 95% intervals over seeds only. They do not cover the luck of the "
                "held-out examples: for that, return a score for each example."
            )
        if not self.metric.higher_is_better:
            text.append(f"A lower {self.metric.label} is better, so a gain is below zero.")
        return " ".join(text)

    def _changes(self, gain: Difference | None) -> str:
        """In the metric's own direction, as the tables have it."""
        assert gain is not None
        if gain.margin == 0 and gain.mean == 0:
            return f"gives exactly the same {self.metric.label}"
        change = spell_change(self.metric.gain(gain), self.metric)
        return f"changes the {self.metric.label} by {change}"

    def _learning_rate(self, setting: Setting) -> str:
        if setting.lr_factor == 1:
            return "your own learning rate"
        if self.lr is None:
            return f"{setting.lr_factor:.3g} times your learning rate"
        return f"a learning rate of {spell_lr(setting.lr_factor, self.lr)} (yours is {self.lr:g})"

    @property
    def _kind(self) -> str:
        return KINDS.get(self.kind, self.kind)


def spell_change(change: Difference, metric: Metric) -> str:
    """Such as "+1.00 [+0.75, +1.25] points"."""
    return format(change, f"+{digits_for(change, metric)}") + _unit(metric)


def digits_for(gain: Difference, metric: Metric) -> str:
    """The metric's own number format, or more decimals where that would hide the interval."""
    if gain.n < 2 or gain.margin == 0:
        return metric.digits
    if metric.digits.endswith("f") and float(format(gain.margin, metric.digits)) != 0:
        return metric.digits
    decimals = 1 - math.floor(math.log10(gain.margin))
    return f".{max(decimals, 0)}f" if abs(decimals) < 8 else ".3g"


def spell_lr(factor: float, own_lr: float | None) -> str:
    return f"×{factor:.3g}" if own_lr is None else f"{own_lr * factor:.3g}"


def _unit(metric: Metric) -> str:
    return " points" if metric.unit == "%" else ""


def _is_tie(difference: Difference | None) -> bool:
    return difference is not None and (
        difference.low <= 0 <= difference.high or not difference.margin
    )


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.99 else f"{100 * share:g}%"
