"""Turn collected results into files, and show their answer and their tables."""

from pathlib import Path
from typing import Any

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
from early_late.report.comparison import draw_comparison
from early_late.report.curve_figures import draw_gde_parts, draw_gradients, draw_training
from early_late.report.diagnosis import DiagnosisReport
from early_late.report.figures import Drawing
from early_late.report.gradient_tables import gde_parts_table, gradient_table
from early_late.report.heat_map import draw_heat_map
from early_late.report.page import render_page
from early_late.report.results import Results
from early_late.report.tables import Table, arm_table, as_csv, run_table, tuning_table
from early_late.report.tensorboard_view import tensorboard_files
from early_late.store.outputs import TENSORBOARD, Outputs

MAX_PROBLEM_LINES = 20
GDE_PARTS = "What GDE is made of"
Drawings = dict[str, Drawing | None]  # by heading


def write_report(results: Results, output: Path) -> bool:
    """Write the files and show the tables. Returns whether any run failed or is missing."""
    title = f"{(results.study.get('name') or 'runs').capitalize()}: {results.title}"
    opening = results.verdict.get("text") or answer(results)
    if not results.verdict.get("arms"):
        drawings = _main_drawings(results) | _curve_drawings(results)
        _write(output, title, opening, _tables(results), drawings, run_table(results), results)
        return show(results)

    diagnosis = DiagnosisReport(results.verdict)
    tables = diagnosis.tables()
    if diagnosis.test:
        tables["Final runs"] = arm_table(results)
    drawings = {"Confirmation": diagnosis.drawing()} | _curve_drawings(results)
    _write(output, title, opening, tables, drawings, run_table(results), results)
    return _show_tables(results, list(tables.values())[:1])


def write_verdict_report(verdict: dict[str, Any], output: Path) -> None:
    """Write the files for a diagnosis of the user's own loop, which has no run folders."""
    diagnosis = DiagnosisReport(verdict)
    title, drawings = "Diagnose: your own training loop", {"Confirmation": diagnosis.drawing()}
    tables, rows = diagnosis.tables(), diagnosis.trial_table()
    _write(output, title, verdict["text"], tables, drawings, rows, None)


def show(results: Results) -> bool:
    say()
    say(" ".join(answer(results)), style="bold")
    return _show_tables(results, list(_tables(results).values()))


def show_report_location(folder: Path) -> None:
    say_unwrapped(f"Report: {short(folder / 'report.html')}")
    if (folder / TENSORBOARD).is_dir():
        show_tensorboard(folder / TENSORBOARD)
        say_unwrapped("  Its margin charts are at http://localhost:6006/#custom_scalars")


def _show_tables(results: Results, tables: list[Table]) -> bool:
    for table in tables:
        if table.brief and not fits_screen(table.header, table.rows):
            table = table.brief
        show_table(table.header, table.rows)
        say(table.caption, style="dim")
    for problem in [*results.damaged, *results.problems][:MAX_PROBLEM_LINES]:
        say(problem)
    if results.problems:
        say(f"{len(results.problems)} runs did not finish, and are left out of the means.")
    if results.incomplete:
        say("The same command retries those that did not diverge.")
    say()
    return results.incomplete


def _write(
    output: Path,
    title: str,
    opening: list[str],
    tables: dict[str, Table],
    drawings: Drawings,
    rows: pd.DataFrame,
    results: Results | None,
) -> None:
    drawn = {heading: drawing for heading, drawing in drawings.items() if drawing}
    events = {}
    if results and sum(len(arm.finished) for arm in results.arms) > 1:
        events = tensorboard_files(results, opening, tables, list(drawn.values()))
    texts = {
        "results.csv": as_csv(rows),
        "table.md": "\n".join(table.markdown() for table in tables.values()),
        "table.tex": "\n".join(table.latex() for table in tables.values()),
        "report.html": render_page(title, opening, tables, drawn, results, bool(events)),
    }
    files = {name: text.encode() for name, text in texts.items()}
    for drawing in drawn.values():
        files |= drawing.files
    Outputs(output, "report").write(files | events)


def _tables(results: Results) -> dict[str, Table]:
    tables = {results.metric.title: arm_table(results), "Tuning": tuning_table(results)}
    if results.is_about_gradients:
        tables |= {"Gradients": gradient_table(results), GDE_PARTS: gde_parts_table(results)}
    return {heading: table for heading, table in tables.items() if table is not None}


def _main_drawings(results: Results) -> Drawings:
    if not results.finished_arms:
        return {}
    return {
        results.metric.title: draw_heat_map(results) or draw_comparison(results),
        "The cutoff, beside the paper": paper.draw_cutoffs(results),
    }


def _curve_drawings(results: Results) -> Drawings:
    drawings = {}
    if results.is_about_gradients:
        drawings["GDE, beside the paper"] = paper.draw_gde(results)
        drawings[GDE_PARTS] = draw_gde_parts(results)
    drawings["Training curves"] = draw_training(results)
    drawings["Gradients"] = draw_gradients(results)
    return drawings
