"""Turn collected results into files, and show their answer and their tables."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import pandas as pd

from early_late.base.console import (
    fits_screen,
    say,
    say_unwrapped,
    short,
    show_table,
    show_tensorboard,
)
from early_late.report import paper
from early_late.report.answer import answer
from early_late.report.curve_figures import (
    draw_gde_parts,
    draw_gradients,
    draw_layers,
    draw_training,
)
from early_late.report.diagnosis import DiagnosisReport
from early_late.report.figures import STYLE, Drawing
from early_late.report.gradient_tables import gde_parts_table, gradient_table
from early_late.report.main_figure import draw_comparison, draw_heat_map
from early_late.report.page import render
from early_late.report.results import Results
from early_late.report.tables import Table, arm_numbers, arm_table, as_csv, run_table, tuning_table
from early_late.report.tensorboard_view import tensorboard_files
from early_late.store.outputs import TENSORBOARD, Outputs

MAX_PROBLEMS = 10  # on screen; the page has them all
GDE_PARTS = "What GDE is made of"


@dataclass(repr=False)
class Study:
    """A written report. A notebook shows its answer, its first table and its main figure."""

    path: Path
    answer: list[str]
    table: pd.DataFrame  # a row an arm
    results: pd.DataFrame  # a row a run
    html: str

    def __repr__(self) -> str:
        return f"{' '.join(self.answer)}\n\n{self.table.to_string(index=False)}"

    def _repr_html_(self) -> str:
        return self.html


@matplotlib.rc_context(STYLE)
def write_report(results: Results, output: Path) -> Study:
    opening, rows = results.verdict.get("text") or answer(results), run_table(results)
    tables = _tables(results)
    main = next(iter(tables), "")
    drawings: dict[str, Drawing | None] = {}
    if results.verdict.get("arms"):
        drawings[main] = DiagnosisReport(results).drawing()
    elif results.finished_arms:
        drawings[main] = draw_heat_map(results) or draw_comparison(results)
        drawings["The cutoff, beside the paper"] = paper.draw_cutoffs(results)
    if results.verdict.get("arms") and all(run.is_trial for run in results.runs):
        rows = DiagnosisReport(results).trial_table()
    if results.is_about_gradients:
        drawings["GDE, beside the paper"] = paper.draw_gde(results)
        drawings[GDE_PARTS] = draw_gde_parts(results)
    drawings |= {"Training curves": draw_training(results), "Gradients": draw_gradients(results)}
    drawings["GDE by layer"] = draw_layers(results)
    drawn = {heading: drawing for heading, drawing in drawings.items() if drawing}

    files = {}
    if sum(len(arm.finished) for arm in results.arms) > 1:
        files = tensorboard_files(results, opening, tables, list(drawn.values()))
    title = f"{(results.study.get('name') or 'report').capitalize()}: {results.title}"
    page = {"answer": opening, "tables": tables, "drawings": drawn, "headings": [*tables | drawn]}
    page |= {"title": title, "tensorboard": TENSORBOARD if files else ""}
    texts = {
        "results.csv": as_csv(rows),
        "table.md": "\n".join(table.markdown() for table in tables.values()),
        "table.tex": "\n".join(table.latex() for table in tables.values()),
        "report.html": render("report.html", results, **page),
    }
    files |= {name: text.encode() for name, text in texts.items()}
    for drawing in drawn.values():
        files |= drawing.files
    Outputs(output, "report").write(files)
    html = render("notebook.html", results, **page)
    return Study(output, opening, arm_numbers(results), rows, html)


def show(results: Results) -> bool:
    """Print the answer and the tables. Returns whether any run failed or is missing."""
    tables = list(_tables(results).values())
    if results.verdict:  # the verdict itself comes last
        tables = tables[:1]
    else:
        say()
        say(" ".join(answer(results)), style="bold")
    for table in tables:
        if table.brief and not fits_screen(table.header, table.rows):
            table = table.brief
        show_table(table.header, table.rows)
        say(table.caption, style="dim")
    problems = [*results.damaged, *results.problems]
    reasons = Counter(problem.partition("\n  log: ")[0] for problem in problems)
    for reason, count in list(reasons.items())[:MAX_PROBLEMS]:
        say_unwrapped(next(problem for problem in problems if problem.startswith(reason)))
        if count > 1:
            say(f"  and {count - 1} more like it")
    if results.problems:
        say(f"{len(results.problems)} runs did not finish, and are left out of the means.")
    if results.incomplete:
        say("The same command retries those that did not diverge.")
    say()
    return results.incomplete


def show_report_location(folder: Path) -> None:
    say_unwrapped(f"Report: {short(folder / 'report.html')}")
    if (folder / TENSORBOARD).is_dir():
        show_tensorboard(folder / TENSORBOARD)


def _tables(results: Results) -> dict[str, Table]:
    """By heading, the main one first."""
    tables: dict[str, Table | None] = {}
    if results.verdict.get("arms"):  # the first verdicts had only their text
        tables |= DiagnosisReport(results).tables()
        if results.verdict["regime"] and results.arms:
            tables["Final runs"] = arm_table(results)
    elif results.arms:
        tables = {results.metric.title: arm_table(results), "Tuning": tuning_table(results)}
    if results.is_about_gradients:
        tables |= {"Gradients": gradient_table(results), GDE_PARTS: gde_parts_table(results)}
    return {heading: table for heading, table in tables.items() if table is not None}
