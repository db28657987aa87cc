"""report.html: one file that needs no network and no neighbours."""

import base64
from html import escape

import pandas as pd

from early_late.report.arm_names import spell
from early_late.report.figures import Drawing
from early_late.report.results import Results
from early_late.report.tables import Table
from early_late.store.identity import DATA_LAYOUT, START
from early_late.store.outputs import TENSORBOARD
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
.answer { font-size: 18px; }
dt { font-weight: 600; }
li { white-space: pre-wrap; }
pre { background: #f4f4f4; padding: .6rem; white-space: pre-wrap; }
"""


PIXELS_AN_INCH = 110  # so that the text of all figures has one size
TERMS = {
    "Early, late and standard dropout": "Early dropout acts only before a cutoff, late dropout "
    "only after it, and standard dropout throughout. Liu et al. (Dropout Reduces Underfitting, "
    "ICML 2023) found that early dropout helps models that underfit, and late dropout models "
    "that overfit.",
    "Arm, baseline, seed": "An arm is one setting, trained once with each seed. A seed fixes the "
    "initial weights and the order of the batches, so each run is compared with the baseline's "
    "run that has the same seed.",
    "GDE and GDV": "The gradient direction error (GDE) is the mean of (1 - cosine) / 2 between a "
    "mini-batch's gradient, with dropout as scheduled, and the whole training set's gradient "
    "without dropout. It is 0 where they point the same way, and 0.5 where they are unrelated. "
    "The gradient direction variance (GDV) is the same between two mini-batches.",
    "GDE here and in the paper": "The paper found that dropout lowers both early in training, for "
    "a ViT on ImageNet at batch 4,096. On early-late's own small models, dropout does not lower "
    "them. The values also differ from the paper's because both fall as the batch grows, and "
    "because the whole-set gradient is taken here in training mode, and from a sample of a "
    "large set.",
}


def render_page(
    title: str,
    answer: list[str],
    tables: dict[str, Table],
    drawings: dict[str, Drawing],
    results: Results,
    has_tensorboard: bool,
) -> str:
    parts = [f"<h1>{escape(title)}</h1>", render_answer(answer, {}, {}), "<h2>Terms</h2><dl>"]
    parts += [f"<dt>{term}</dt><dd>{escape(meaning)}</dd>" for term, meaning in TERMS.items()]
    parts += ["</dl>", *_sections(tables, drawings)]
    if has_tensorboard:
        words = "To explore the curves, run this in the folder of this page:"
        parts.append(_command(words, f"tensorboard --logdir {TENSORBOARD}"))
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{STYLE}</style><body>"
    )
    return "\n".join([head, *parts, *_about_runs(results), "</html>", ""])


def render_answer(answer: list[str], tables: dict[str, Table], drawings: dict[str, Drawing]) -> str:
    """The answer with these tables and figures. It needs no style sheet, so a notebook shows it."""
    parts = ['<div class="verdict">', *_answer(answer), "</div>", *_sections(tables, drawings)]
    return "\n".join(parts)


def _sections(tables: dict[str, Table], drawings: dict[str, Drawing]) -> list[str]:
    parts = []
    for heading in tables | drawings:
        parts.append(f"<h2>{escape(heading)}</h2>")
        if drawing := drawings.get(heading):
            source = f"data:image/png;base64,{base64.b64encode(drawing.png).decode()}"
            width = round(PIXELS_AN_INCH * drawing.figure.get_figwidth())
            parts.append(f'<img alt="{escape(heading)}" width="{width}" src="{source}">')
            parts.append(_caption(drawing.caption))
        if heading in tables:
            parts.append(_table(tables[heading]))
    return parts


def _answer(lines: list[str]) -> list[str]:
    """The answer and the command, and then what they rest on."""
    commands, details = [], []
    for words, command in map(split_command, lines[1:]):
        if command:
            commands.append(_command(words, command))
        else:
            details.append(f"<p>{escape(words)}</p>")
    return [f'<p class="answer"><b>{escape(lines[0])}</b></p>', *commands, *details]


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
    if shared:
        table = _table(Table(["Key", "Value"], shared, ""))
        parts.append(f"<details><summary>Settings that all runs share</summary>{table}</details>")
    return parts


def _table(table: Table) -> str:
    html = pd.DataFrame(table.rows, columns=table.header).to_html(index=False, border=0)
    return f'<div class="scroll">{html}</div>{_caption(table.caption)}'
