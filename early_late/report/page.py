"""Fill in templates/: report.html, which needs no network and no neighbours, and notebook.html."""

from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from early_late.report.arms import spell
from early_late.report.results import Results
from early_late.store.identity import DATA_LAYOUT, START
from early_late.studies.verdict import split_command

TEMPLATES = Environment(
    loader=PackageLoader("early_late.report"),
    autoescape=True,  # so that the user's text stays text
    trim_blocks=True,
    undefined=StrictUndefined,
)
TEMPLATES.filters["base64"] = lambda content: b64encode(content).decode()
TEMPLATES.filters["split_command"] = split_command


def render(template: str, results: Results, **parts: Any) -> str:
    settings = {key: value for arm in results.arms for key, value in arm.settings.items()}
    hidden = (*results.varying, "schedule.name", START, DATA_LAYOUT)
    shared = [(k, spell(v)) for k, v in settings.items() if k not in hidden and v is not None]
    return TEMPLATES.get_template(template).render(results=results, shared=shared, **parts)
