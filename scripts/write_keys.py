"""Write docs/keys.md from the config's schema and conf/.

python scripts/write_keys.py
"""

from pathlib import Path

from early_late.cli.help import described_keys
from early_late.config import GROUPS, packaged_options
from early_late.config.compose import Composer

PAGE = Path(__file__).parents[1] / "docs" / "keys.md"
OPENING = """\
<!-- Made by scripts/write_keys.py from early_late/config/. Edit those, not this page. -->
# Keys

Write `key=value` on the command line, or `key: value` in a YAML file. A model, dataset, experiment
or study may bring other defaults, and a model adds options such as `model.width`.
`early-late train --cfg job` prints the values that a command would use.
"""


def page() -> str:
    chosen = Composer([]).raw.hydra.runtime.choices
    groups = [
        [_code(group), _code(chosen[group]), ", ".join(map(_code, packaged_options(group)))]
        for group in GROUPS
    ]
    keys = [[_code(key), _code(default), text] for key, (default, text) in described_keys().items()]
    return (
        f"{OPENING}\n## Groups\n\n{_table(['Group', 'Default', 'Options'], groups)}"
        f"\n## All keys\n\n{_table(['Key', 'Default', 'Meaning'], keys)}"
    )


def _table(header: list[str], rows: list[list[str]]) -> str:
    first, *others = (f"| {' | '.join(row)} |\n" for row in (header, *rows))
    return "".join([first, "|---|---|---|\n", *others])


def _code(text: str | None) -> str:
    return f"`{text}`" if text else ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
