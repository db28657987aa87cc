"""What `--help` prints. A key's meaning comes from the schema, and its default from conf/."""

import textwrap
from dataclasses import replace
from typing import Any

from early_late.config import GROUPS, packaged_options
from early_late.config.compose import Composer
from early_late.config.schema import MISSING, MODEL_KEYS, StudyConfig, flatten
from early_late.config.settings import walk

OVERVIEW = """\
early-late: does early or late dropout help your model?

Commands
  train [key=value ...]      train one run; with -m, a grid of runs
  sweep [key=value ...]      run a study over paired seeds and draw its figure
  diagnose [key=value ...]   does dropout beat a tuned learning rate?
  report DIR...              tables, figures and a page from folders of runs
  evaluate RUN | FILE        measure a finished run again, or a file of weights
  prune RUN...               accuracy against the hidden units kept

Examples
  early-late train
  early-late sweep study.seeds=5 -- python train.py
  early-late diagnose dataset=folder dataset.root=photos model=vit_micro

Options
  early-late COMMAND --help  that command's keys and examples
  --version
"""

# In a page, a line that starts with @ lists keys or groups to describe.
PAGES = {
    "train": """\
Usage: early-late train [-m] [key=value ...]

Train one run. With -m, train every combination of values such as a,b,c.

Examples
  early-late train
  early-late train model=vit_micro schedule=late schedule.cutoff_epoch=4
  early-late train -m schedule=none,standard,early seed=0,1,2
  early-late train dataset=table dataset.path=birds.csv dataset.target=species
  early-late train experiment=language

Groups
@ model dataset task optimizer schedule experiment

Keys, with their defaults
@ dropout.rate dropout.kind schedule.cutoff_epoch schedule.cutoff_share schedule.shape
@ epochs batch_size max_piece_size optimizer.lr model.checkpoint ema_decay seed device
""",
    "sweep": """\
Usage: early-late sweep [study=NAME] [key=value ...] [-- COMMAND]

Vary a setting over paired seeds, and compare each arm with the baseline.
The keys of `early-late train --help` set the recipe that all arms share.

Examples
  early-late sweep dry_run=true
  early-late sweep study=rate study.seeds=5 'study.values=[0.05,0.1,0.3]'
  early-late sweep study.seeds=5 -- python train.py

Groups
@ study

Keys that each study sets for itself, with the defaults for a study of your own
@ study.key study.values study.shares study.second_key study.second_values
@ study.schedules study.references study.tune_key study.tune_values

Keys, with their defaults
@ study.seeds study.metric study.tune_seeds study.lr_factors resume
""",
    "diagnose": """\
Usage: early-late diagnose [key=value ...] [-- COMMAND]

Tune the learning rate, find out whether the model underfits or overfits, search
for the best early or late dropout, and confirm it on fresh seeds.
The keys of `early-late train --help` choose the model, the data and the recipe.

Examples
  early-late diagnose dry_run=true
  early-late diagnose dataset=folder dataset.root=photos model=vit_micro
  early-late diagnose diagnose.max_runs=30 -- python train.py

Keys, with their defaults
@ diagnose.max_runs diagnose.seeds diagnose.search_seeds diagnose.lr_factors
@ diagnose.rate_factors diagnose.cutoff_shares task.metric resume
""",
    "report": """\
Usage: early-late report DIR... [key=value ...]

Make tables, figures and report.html from folders of runs, finished or not.
It trains nothing.

Examples
  early-late report outputs/my-sweep
  early-late report outputs/early outputs/late output_dir=outputs/both

Keys
  output_dir=DIR               By default the folder itself, if you name one
                               folder of runs, or else a new one under outputs/.
  baseline=ARM                 Compare with this arm, as the table names it.
  ignore_code_changes=false    Pool runs that differ only in code.
""",
    "evaluate": """\
Usage: early-late evaluate RUN | FILE [key=value ...]

Measure a finished run again, or a file of weights, such as a checkpoint from
the paper's code. A file gets its top-5 accuracy too. Nothing is written.
Choose a file's model and data as for `train`, or with --config-dir RUN.

Examples
  early-late evaluate outputs/late
  early-late evaluate outputs/late/checkpoint.pt --config-dir outputs/late
  early-late evaluate vit.pth experiment=paper_basic dataset.root=imagenet

Keys, for a run whose data has moved or for another device
@ dataset.root dataset.path device
""",
    "prune": """\
Usage: early-late prune RUN... [key=value ...]

Remove units from the last hidden layer of finished runs, by three methods, and
draw accuracy against the units kept. It suits model=mlp and model=cnn.

Examples
  early-late prune outputs/late
  early-late prune outputs/early outputs/late draws=10

Keys
  draws=30                     How often the random methods are repeated.
@ output_dir dataset.root dataset.path device
""",
}

FOR_TRAINING = """\
@ output_dir dry_run ignore_code_changes

Options
  --cfg job                    Print every key with its value, and stop.
  --config-dir DIR             Your own YAML files. --config-name picks one.
  hydra/launcher=NAME          For many runs: joblib (default), submitit_slurm,
                               submitit_local.

Run the same command again to resume it.
"""


def help_for(command: str) -> str:
    """The command's page, or the overview if there is no such command."""
    if command not in PAGES:
        return OVERVIEW
    page = PAGES[command] + (FOR_TRAINING if command in ("train", "sweep", "diagnose") else "")
    keys, lines = described_keys(), []
    for line in page.splitlines():
        if not line.startswith("@"):
            lines.append(line)
            continue
        for name in line.split()[1:]:
            if name in GROUPS:
                lines.append(_entry(f"{name}=", ", ".join(packaged_options(name)), column=15))
            else:
                default, meaning = keys[name]
                lines.append(_entry(f"{name}={default}", meaning.replace("`", ""), column=31))
    return "\n".join(lines) + "\n"


def described_keys() -> dict[str, tuple[str, str]]:
    """Each key's default and meaning. Under `study`, they are those of a study of the user's."""
    config = replace(Composer([]).config(), study=StudyConfig())
    defaults = flatten(config.as_tree())
    meanings = MODEL_KEYS | {key: entry.metadata.get("meaning") for key, entry, _ in walk(config)}
    return {key: (_spelled(defaults.get(key, "")), text) for key, text in meanings.items() if text}


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, str):
        return "" if value == MISSING else value
    return "null" if value is None else str(value).lower()


def _entry(name: str, text: str, column: int) -> str:
    """The text beside the name, or under a name that is too long for that."""
    name, indent = f"  {name} ", " " * column
    text = textwrap.fill(text, 80, initial_indent=indent, subsequent_indent=indent)
    return name + text[len(name) :] if len(name) <= column else f"{name.rstrip()}\n{text}"
