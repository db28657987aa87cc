"""`early-late report`: tables, figures and a page from any folders of runs."""

from pathlib import Path

from early_late.errors import UserError
from early_late.files import (
    make_folder,
    output_path,
    read_json,
    refuse_to_replace_results,
    write_text,
)
from early_late.results import figures
from early_late.results.collect import Results, collect
from early_late.results.curves import gradient_table
from early_late.results.page import render_page
from early_late.results.tables import Table, arm_table, run_table, tuning_table, write_csv
from early_late.runs.console import console, say, short, show_table
from early_late.runs.identity import digest, folder_name

MAX_PROBLEM_LINES = 20
WIDE_SCREEN = 120


def report_command(paths: list[Path], output_dir: str | None) -> int:
    """The report goes into the folder that it is about, if that is one folder of runs."""
    output = output_path(output_dir, f"report-{digest([str(path.resolve()) for path in paths])}")
    if not output_dir and len(paths) == 1 and not (paths[0] / "identity.json").exists():
        output = paths[0].absolute()
    elif (output / "sweep.json").exists() and [output.resolve()] != [p.resolve() for p in paths]:
        raise UserError(f"{output} holds a sweep's own results. Choose another output_dir.")
    if not any((output / name).exists() for name in ("sweep.json", "report.html")):
        refuse_to_replace_results(output, "comparison")
    report(paths, output)
    say(f"Report: {short(output / 'report.html')}")
    return 0


def report(paths: list[Path], output: Path) -> bool:
    """Returns whether any run failed or is missing."""
    results = collect(paths)
    tables = _tables(results)
    make_folder(output)
    write_csv(run_table(results), output / "results.csv")
    write_text(output / "table.md", "\n".join(table.markdown() for table in tables.values()))
    write_text(output / "table.tex", "\n".join(table.latex() for table in tables.values()))

    images = {}
    if any(arm.finished for arm in results.arms):
        name = folder_name(results.study.get("name", "comparison"))
        drawn = {
            # The gradients study keeps its name for the figure that it is about.
            "Accuracy": (figures.draw_comparison(results), name.replace("gradients", "comparison")),
            "Training curves": (figures.draw_training(results), "curves"),
            "Gradients": (figures.draw_gradients(results), "gradients"),
        }
        for heading, (figure, file) in drawn.items():
            if figure is not None:
                images[heading] = figures.save_figure(figure, output, file)
    verdict = paths[0] / "verdict.json"
    text = read_json(verdict)["text"] if results.study and verdict.exists() else []
    write_text(output / "report.html", render_page(results, tables, images, text))
    return show(results, tables)


def show(results: Results, tables: dict[str, Table] | None = None) -> bool:
    for table in (tables or _tables(results)).values():
        if console.is_terminal and console.width < WIDE_SCREEN:
            table = table.only([name for name in table.header if name not in ("±", "Δ train loss")])
        show_table(table.header, table.rows)
        console.print(table.caption, style="dim")
    for problem in results.problems[:MAX_PROBLEM_LINES]:
        say(problem)
    if results.problems:
        retry = " The same command retries those that did not diverge." * results.incomplete
        say(f"{len(results.problems)} runs did not finish, and are left out of the means.{retry}")
    say()
    return results.incomplete


def _tables(results: Results) -> dict[str, Table]:
    tables = {"Accuracy": arm_table(results), "Tuning": tuning_table(results)}
    if results.study.get("probe_points"):
        tables["Gradients"] = gradient_table(results)
    return {heading: table for heading, table in tables.items() if table is not None}
