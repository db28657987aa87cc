"""The table of runs, and the table of arms in each of its formats."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from early_late.report.arms import spell
from early_late.report.collect import collect
from early_late.report.results import ArmResults, Results
from early_late.store.folder import metric_columns
from early_late.studies.sentences import digits_for
from early_late.studies.statistics import Difference

LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "±": r"$\pm$", "Δ": r"$\Delta$", "[": "{[}", "]": "{]}"},
}


@dataclass
class Table:
    """Written out here: pandas' Markdown leaves a user's text unescaped, and its LaTeX ± and Δ."""

    header: list[str]
    rows: list[list[str]]
    caption: str
    brief: "Table | None" = None  # stands in for it where there is little room

    def markdown(self) -> str:
        def line(cells: list[str]) -> str:
            return "| " + " | ".join(map(escape_markdown, cells)) + " |"

        rule = "|---|" + "--:|" * (len(self.header) - 1)
        caption = escape_markdown(self.caption)
        return "\n".join([line(self.header), rule, *map(line, self.rows), "", caption, ""])

    def latex(self) -> str:
        def line(cells: list[str]) -> str:
            return " & ".join(cell.translate(str.maketrans(LATEX)) for cell in cells) + r" \\"

        start = r"\begin{tabular}{l" + "r" * (len(self.header) - 1) + "}"
        body = [r"\toprule", line(self.header), r"\midrule", *map(line, self.rows), r"\bottomrule"]
        return "\n".join([f"% {self.caption}", start, *body, r"\end{tabular}", ""])


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\|*`<]|\](?=\())", r"\\\1", text)


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a quote before it."""
    quoted = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    return quoted.to_csv(index=False, lineterminator="\n")


def run_table(results: Results) -> pd.DataFrame:
    others = [key for key in results.varying if key != "schedule.cutoff_epoch"]
    rows = []
    for arm in results.arms:
        for seed, run in arm.by_seed.items():
            cutoff = {"cutoff_epoch": arm.settings.get("schedule.cutoff_epoch")}
            numbers = [*metric_columns(run.metrics), results.metric.column(at_best_epoch=True)]
            if run.is_trial:
                cutoff, numbers = {}, ["test_score"]
            row = {"schedule": arm.schedule, **cutoff, "seed": seed}
            row |= {key: arm.settings.get(key) for key in others}
            row |= {key: run.summary.get(key) for key in ("status", *numbers)}
            row |= {"evaluate_on": arm.settings["dataset.evaluate_on"], "run": run.folder.path.name}
            rows.append(row | ({"environment": run.environment} if run.environment else {}))
    return pd.DataFrame(rows)


def load_results(*folders: str | Path) -> pd.DataFrame:
    """A row for each run in the folders: what results.csv holds, and the run's `path`."""
    results = collect([Path(folder).expanduser() for folder in folders])
    return run_table(results).assign(path=[run.folder.path for run in results.runs])


def arm_numbers(results: Results) -> pd.DataFrame:
    """The table of arms, as numbers. `low` and `high` bound the difference's 95% interval."""
    return pd.DataFrame(
        {
            "arm": arm.name,
            "schedule": arm.schedule,
            **{key: arm.settings.get(key) for key in results.shown},
            "n": len(arm.finished),
            results.column: arm.mean(results.column).mean,
            "baseline": arm.baseline.name if arm.baseline else None,
            "difference": change.mean,
            "low": change.low,
            "high": change.high,
            "holm_p": change.p,
        }
        for arm, change in results.changes(results.column).items()
    )


def arm_table(results: Results) -> Table:
    arms, metric, column = results.arms, results.metric, results.column
    gains, change = list(results.changes(column).values()), f"Δ from {results.baseline_name}"
    narrowest = min((g for g in gains if g.margin > 0), key=lambda g: g.margin, default=gains[0])
    digits = metric.digits if metric.digits.endswith("f") else digits_for(narrowest, metric)
    loss_changes = [arm.minus(arm.baseline, "train_loss") for arm in arms]
    against = [arm.baseline.name if arm.baseline else "" for arm in arms]
    columns = {
        "Arm": [arm.name for arm in arms],
        "n": [_count(arm, gain) for arm, gain in zip(arms, gains, strict=True)],
        "Diverged": [str(arm.diverged or "") for arm in arms],
        metric.title: [_with_margin(arm.mean(column), digits) for arm in arms],
        "Baseline": against if results.baseline_name == "its baseline" else [],
        change: [_difference(gain, digits) for gain in gains],
        "Holm p": [_p_value(gain.p) for gain in gains],
        "Train loss": [_number(arm.mean("train_loss").mean, ".4f") for arm in arms],
        "Δ train loss": [_difference(change, ".4f") for change in loss_changes],
    }
    brief = columns | {
        metric.title: [_number(arm.mean(column).mean, digits) for arm in arms],
        change: [_with_margin(gain, f"+{digits}") for gain in gains],
        "Δ train loss": [_with_margin(change, "+.4f") for change in loss_changes],
    }
    if any(brief["Δ train loss"]):
        del brief["Train loss"]
    epoch = "at the best epoch" if results.at_best_epoch else "after training"
    direction = "" if metric.higher_is_better else " Lower is better."
    sentences = [
        f"{metric.heading(results.held_out)} {epoch}, mean over n seeds.{direction}",
        "Δ is the difference from the baseline's run with the same seed. Brackets and ± are 95% "
        "intervals over seeds. Holm p is corrected for the number of arms: below 0.05, the "
        "difference counts as real.",
        *results.notes,
    ]
    caption = " ".join(sentences)
    return replace(_from_columns(columns, caption), brief=_from_columns(brief, caption))


def tuning_table(results: Results) -> Table | None:
    """What each arm chose on validation data, and how the chosen settings compare."""
    if not results.picks:
        return None
    key, metric = results.study["tune_key"], results.metric
    digits = metric.digits
    changes, rows = tuned_changes(results), []
    scores = {pick["arm"]: [score for _, score in pick["validation"]] for pick in results.picks}
    for arm, change in changes.items():
        cells = ["diverged" if s is None else format(s, digits) for s in scores[arm.key]]
        rows.append([arm.name, *cells, _difference(change, digits)])
    values = [spell(value, key) for value, _ in results.picks[0]["validation"]]
    caption = (
        f"{metric.heading('validation')} by {key}, on other seeds. Δ is in {results.held_out} "
        f"{metric.label}, with each arm at the value that it chose."
    )
    return Table(["Chosen", *values, f"Δ from {results.baseline_name}"], rows, caption)


def tuned_changes(results: Results) -> dict[ArmResults, Difference]:
    """Each chosen arm against its baseline, which is at its own best value if it was tuned too."""
    key, arms = results.study.get("tune_key", ""), {arm.key: arm for arm in results.arms}
    chosen = [arms[pick["arm"]] for pick in results.picks if pick["arm"] in arms]
    tuned_baselines = {arm.recipe(key): arm for arm in chosen if arm in results.baselines}
    changes = {}
    for arm in chosen:
        rival = tuned_baselines.get(arm.recipe(key), arm.baseline)
        changes[arm] = arm.minus(None if rival is arm else rival, results.column)
    return changes


def _from_columns(columns: dict[str, list[str]], caption: str) -> Table:
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    return Table(list(filled), [list(row) for row in zip(*filled.values(), strict=True)], caption)


def _count(arm: ArmResults, gain: Difference) -> str:
    done = len(arm.finished)
    return f"{done} ({gain.n} paired)" if arm.baseline and gain.n < done else str(done)


def _number(value: float, spec: str) -> str:
    return "" if math.isnan(value) else format(value, spec)


def _difference(difference: Difference, digits: str) -> str:
    return format(difference, f"+{digits}") if difference.n else ""


def _with_margin(value: Difference, spec: str) -> str:
    margin = f" ±{value.margin:{spec.lstrip('+')}}" if value.n > 1 else ""
    return _number(value.mean, spec) + margin


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else _number(p, ".3f")
