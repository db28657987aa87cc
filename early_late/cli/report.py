"""`early-late report`: tables, figures and a page from any folders of runs."""

from pathlib import Path

from early_late.base.console import say
from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.report.collect import collect, read_verdict
from early_late.report.write import show_report_location, write_report, write_verdict_report
from early_late.store.identity import digest
from early_late.store.outputs import Outputs, report_files


def report(paths: list[Path], output_dir: str | None, ignore_code_changes: bool) -> int:
    """The report goes into the folder that it is about, if that is one folder of runs."""
    # A diagnosis of the user's own loop has scores, but no run folders.
    verdict = read_verdict(paths[0]) if len(paths) == 1 and (paths[0] / "trials").is_dir() else {}
    results = None if verdict else collect(paths, ignore_code_changes)
    output = output_path(output_dir, f"report-{digest([str(path.resolve()) for path in paths])}")
    if not output_dir and len(paths) == 1 and not (paths[0] / "identity.json").exists():
        names = report_files(results.study.get("name", "") if results else "diagnose")
        if foreign := Outputs(paths[0], "report").foreign(names):
            say(f"{paths[0] / foreign[0]} may be your own work, so the report goes elsewhere.")
        else:
            output = paths[0].absolute()
    elif (output / "sweep.json").exists() and [output.resolve()] != [p.resolve() for p in paths]:
        raise UserError(f"{output} holds a sweep's own results. Choose another output_dir.")
    if results:
        write_report(results, output)
    else:
        write_verdict_report(verdict, output)
    show_report_location(output)
    return 0
