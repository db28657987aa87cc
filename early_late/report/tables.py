"""The table of runs, and the table of arms in each of its formats."""

import math
import re
from dataclasses import dataclass, replace

import pandas as pd

from early_late.report.arm_names import spell
from early_late.report.results import ArmResults, Results
from early_late.store.folder import metric_columns
from early_late.store.identity import TREATMENT, digest, without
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
    best = results.metric.column(at_best_epoch=True)
    return pd.DataFrame(
        {
            "schedule": arm.schedule,
            "cutoff_epoch": arm.settings.get("schedule.cutoff_epoch"),
            "seed": seed,
            **{key: arm.settings.get(key) for key in others},
            **{key: run.summary.get(key) for key in ("status", *metric_columns(run.metrics), best)},
            "evaluate_on": arm.settings["dataset.evaluate_on"],
            "run": run.folder.path.name,
            **({"environment": run.environment} if run.environment else {}),
        }
        for arm in results.arms
        for seed, run in arm.by_seed.items()
    )


def arm_table(results: Results) -> Table:
    arms, metric, column = results.arms, results.metric, results.column
    digits = metric.digits
    gains = list(results.changes(column).values())
    loss_changes = [arm.minus(arm.baseline, "train_loss") for arm in arms]
    epoch, other_epoch = ("best", "Final") if results.at_best_epoch else ("final", "Best")
    other_column = metric.column(at_best_epoch=not results.at_best_epoch)
    columns = {
        "Arm": [arm.name for arm in arms],
        "n": [_count(arm, gain) for arm, gain in zip(arms, gains, strict=True)],
        "Diverged": [str(arm.diverged or "") for arm in arms],
        metric.title: [_number(arm.mean(column).mean, digits) for arm in arms],
        "±": [_number(arm.mean(column).margin, digits) for arm in arms],
        "Δ from none": [_difference(gain, digits) for gain in gains],
        "Holm p": [_p_value(gain.p) for gain in gains],
        other_epoch: [_number(arm.mean(other_column).mean, digits) for arm in arms],
        "Train loss": [_number(arm.mean("train_loss").mean, ".4f") for arm in arms],
        "Δ train loss": [_difference(change, ".4f") for change in loss_changes],
    }
    brief = {name: cells for name, cells in columns.items() if name not in ("±", other_epoch)}
    brief["Δ from none"] = [_with_margin(gain, digits) for gain in gains]
    brief["Δ train loss"] = [_with_margin(change, ".4f") for change in loss_changes]
    if any(brief["Δ train loss"]):
        del brief["Train loss"]
    direction = "" if metric.higher_is_better else " Lower is better."
    caption = (
        f"{metric.heading(results.held_out)} at the {epoch} epoch, mean over n seeds.{direction} "
        "Differences are paired by seed. Intervals are 95%, over seeds only: they leave out the "
        "held-out set's own sampling error."
    )
    caption = " ".join([caption, *results.notes])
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
    values = [spell(value) for value, _ in results.picks[0]["validation"]]
    caption = (
        f"{metric.heading('validation')} by {key}, on other seeds. Δ is in {results.held_out} "
        f"{metric.label}, with each arm at the value that it chose."
    )
    return Table(["Chosen", *values, "Δ from none"], rows, caption)


def tuned_changes(results: Results) -> dict[ArmResults, Difference]:
    """Each chosen arm against no dropout, which is at its own best value if it was tuned too."""
    key, arms = results.study.get("tune_key", ""), {arm.key: arm for arm in results.arms}
    chosen = [arms[pick["arm"]] for pick in results.picks if pick["arm"] in arms]
    plain = {_untuned(arm, key): arm for arm in chosen if arm.schedule == "none"}
    changes = {}
    for arm in chosen:
        rival = plain.get(_untuned(arm, key), arm.baseline)
        changes[arm] = arm.minus(None if rival is arm else rival, results.column)
    return changes


def _from_columns(columns: dict[str, list[str]], caption: str) -> Table:
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    return Table(list(filled), [list(row) for row in zip(*filled.values(), strict=True)], caption)


def _untuned(arm: ArmResults, tuned_key: str) -> str:
    return digest(without(arm.settings, *TREATMENT, tuned_key))


def _count(arm: ArmResults, gain: Difference) -> str:
    done = len(arm.finished)
    return f"{done} ({gain.n} paired)" if arm.baseline and gain.n < done else str(done)


def _number(value: float, spec: str) -> str:
    return "" if math.isnan(value) else format(value, spec)


def _difference(difference: Difference, digits: str) -> str:
    return format(difference, f"+{digits}") if difference.n else ""


def _with_margin(difference: Difference, digits: str) -> str:
    margin = f" ±{difference.margin:{digits}}" if difference.n > 1 else ""
    return _number(difference.mean, f"+{digits}") + margin


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else _number(p, ".3f")
