"""report.html: one file that needs no network and no neighbours."""

import base64
from html import escape

from early_late.report.collect import Results, spell
from early_late.report.tables import Table
from early_late.store.identity import DATA_LAYOUT, START
from early_late.studies.verdict import split_command

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 64rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word; }
img { max-width: 100%; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; }
.caption { color: #555; font-size: 13px; }
.verdict { border-left: 4px solid #0072B2; padding-left: 1rem; }
.answer { font-size: 18px; font-weight: 600; }
pre { background: #f4f4f4; padding: .6rem; white-space: pre-wrap; }
"""


def render_page(
    title: str,
    answer: list[str],
    tables: dict[str, Table],
    figures: dict[str, tuple[bytes, str]],  # each a PNG and its caption
    results: Results | None,
    commands: dict[str, str],  # by what they do
) -> str:
    """`results` is None for a diagnosis of the user's own loop, which has no run folders."""
    parts = [f"<h1>{escape(title)}</h1>", *_answer(answer)]
    for heading in dict.fromkeys([*tables, *figures]):
        parts.append(f"<h2>{heading}</h2>")
        if heading in figures:
            png, caption = figures[heading]
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            parts += [f'<img alt="{heading}" src="{source}">', _caption(caption)]
        if heading in tables:
            parts.append(_table(tables[heading]))
    parts += [_command(words, command) for words, command in commands.items()]
    if results:
        parts += _about_runs(results)
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{STYLE}</style><body>"
    )
    return "\n".join([head, *parts, "</html>", ""])


def _answer(lines: list[str]) -> list[str]:
    """The answer and the command, and then what they rest on."""
    if not lines:
        return []
    commands, details = [], []
    for words, command in map(split_command, lines[1:]):
        if command:
            commands.append(_command(words, command))
        else:
            details.append(f"<p>{escape(words)}</p>")
    answer = f'<p class="answer">{escape(lines[0])}</p>'
    return ['<div class="verdict">', answer, *commands, *details, "</div>"]


def _command(words: str, command: str) -> str:
    return f"<p>{escape(words)}</p><pre><code>{escape(command)}</code></pre>"


def _caption(text: str) -> str:
    return f'<p class="caption">{escape(text)}</p>' if text else ""


def _about_runs(results: Results) -> list[str]:
    parts = []
    lists = {"Runs that did not finish": results.problems, "Damaged files": results.damaged}
    for heading, lines in lists.items():
        if lines:
            items = (f"<li>{escape(line)}</li>" for line in lines)
            parts += [f"<h2>{heading}</h2><ul>", *items, "</ul>"]
    settings = {key: value for arm in results.arms for key, value in arm.settings.items()}
    shared = [
        [key, spell(value)]
        for key, value in settings.items()
        if key not in (*results.varying, "schedule.name", START, DATA_LAYOUT) and value is not None
    ]
    table = _table(Table(["Key", "Value"], shared, ""))
    parts.append(f"<details><summary>Settings that all runs share</summary>{table}</details>")
    return parts


def _table(table: Table) -> str:
    def line(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "\n".join([line(table.header, "th"), *(line(row, "td") for row in table.rows)])
    return f'<div class="scroll"><table>{rows}</table></div>{_caption(table.caption)}'
