"""`early-late report`: tables, figures and a page from any folders of runs."""

from pathlib import Path

from early_late.base.console import say
from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.report.collect import collect
from early_late.report.write import show, show_report_location, write_report
from early_late.store.identity import digest
from early_late.store.outputs import Outputs, report_files


def report(paths: list[Path], settings: dict[str, str]) -> int:
    """The report goes into the folder that it is about, if that is one folder of runs."""
    output_dir, baseline = settings.pop("output_dir", None), settings.pop("baseline", None)
    ignore = settings.pop("ignore_code_changes", "false").lower()
    if settings or ignore not in ("true", "false"):
        raise UserError(
            "report takes folders, output_dir=DIR, baseline=ARM and ignore_code_changes=true."
        )
    results = collect(paths, ignore == "true", baseline)
    output = output_path(output_dir, f"report-{digest([str(path.resolve()) for path in paths])}")
    if not output_dir and len(paths) == 1 and not (paths[0] / "identity.json").exists():
        names = report_files("diagnose" if results.verdict else results.study.get("name", ""))
        if foreign := Outputs(paths[0], "report").foreign(names):
            say(f"{paths[0] / foreign[0]} may be your own work, so the report goes elsewhere.")
        else:
            output = paths[0].absolute()
    elif (output / "sweep.json").exists() and [output.resolve()] != [p.resolve() for p in paths]:
        raise UserError(f"{output} holds a sweep's own results. Choose another output_dir.")
    write_report(results, output)
    show(results)
    show_report_location(output)
    return 0
