"""What `--help` prints: an overview, and a page for each command. A key stands with its default."""

import textwrap

from early_late.config import GROUPS, packaged_options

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
  early-late sweep dry_run=true
  early-late diagnose dataset=folder dataset.root=photos model=vit_micro

Options
  early-late COMMAND --help  that command's keys and examples
  --version
"""

TRAIN = """\
Usage: early-late train [-m] [key=value ...]

Train one run. With -m, train every combination of values such as a,b,c.

Examples
  early-late train
  early-late train model=vit_micro schedule=late schedule.cutoff_epoch=4
  early-late train -m schedule=none,standard,early seed=0,1,2
  early-late train dataset=table dataset.path=birds.csv dataset.target=species
  early-late train experiment=language

Groups
{groups}

Keys, with their defaults
  dropout.rate=0.1             the peak probability of dropping
  dropout.kind=dropout         or stochastic_depth, drop_connect, input
  schedule.cutoff_epoch=null   where early dropout ends or late dropout begins;
                               null: after a sixth of the run
  schedule.shape=linear        of early dropout; or constant, cosine
  epochs=12
  batch_size=256               of one update, over all processes
  max_piece_size=null          the most examples in a process's memory at once
  optimizer.lr=0.004           the peak, after the warm-up
  model.checkpoint=null        a file of starting weights
  ema_decay=null               evaluate a moving average of the weights
  seed=0
  device=auto                  or cpu, cuda, cuda:N, mps
{shared_keys}{options}"""

SWEEP = """\
Usage: early-late sweep [study=NAME] [key=value ...]

Vary a setting over paired seeds, and compare each arm with no dropout.
The keys of `early-late train --help` set the recipe that all arms share.

Examples
  early-late sweep dry_run=true
  early-late sweep study=rate study.seeds=5 'study.values=[0.05,0.1,0.3]'
  early-late sweep study=late
  early-late sweep study=grid

Groups
{studies}

Keys, with their defaults
  study.seeds=10               for each arm, counted from `seed`
  study.metric=final           the epoch at which arms are compared; or best
  study.tune_seeds=5           for choices that are made on validation data
{shared_keys}
Keys that each study sets for itself
  study.key                    the key or group that varies
  study.values                 its values
  study.shares                 or its values as shares of `epochs`
  study.second_key             a second key, for a grid over both
  study.second_values          its values
  study.schedules              each of these runs at every value
  study.references             the schedules to compare with
  study.tune_key               each arm takes its best value of this key
  study.tune_values            from among these
{options}"""

DIAGNOSE = """\
Usage: early-late diagnose [key=value ...]

Tune the learning rate, find out whether the model underfits or overfits, search
for the best early or late dropout, and confirm it on fresh seeds.
The keys of `early-late train --help` choose the model, the data and the recipe.

Examples
  early-late diagnose dry_run=true
  early-late diagnose dataset=folder dataset.root=photos model=vit_micro
  early-late diagnose task.metric=balanced_accuracy diagnose.max_runs=30

Keys, with their defaults
  diagnose.max_runs=null       a cap on the number of runs
  diagnose.seeds=6             the most to find the regime, and those to confirm
  diagnose.search_seeds=3      for the candidates that lead after one seed
  diagnose.lr_factors=[0.333,3]
                               times optimizer.lr; [] turns the tuning off
  diagnose.rate_factors=[1,2]  times dropout.rate
  diagnose.cutoff_shares=[0.0833,0.167,0.5]
                               the cutoffs to try, as shares of the run
  task.metric=null             what is compared; null: accuracy, mse or loss
{shared_keys}{options}"""

REPORT = """\
Usage: early-late report DIR... [output_dir=DIR]

Make tables, figures and report.html from folders of runs, finished or not.
It trains nothing.

Examples
  early-late report outputs/my-sweep
  early-late report outputs/early outputs/late output_dir=outputs/both

Keys
  output_dir=DIR               by default the folder itself, if you name one
                               folder of runs, or else a new one under outputs/
  ignore_code_changes=false    pool runs that differ only in code
"""

EVALUATE = """\
Usage: early-late evaluate RUN [key=value ...]
       early-late evaluate FILE [key=value ...]

Measure a finished run again, or a file of weights, such as a checkpoint from
the paper's code. A file gets its top-5 accuracy too. Nothing is written.

Examples
  early-late evaluate outputs/late
  early-late evaluate outputs/late/checkpoint.pt --config-dir outputs/late
  early-late evaluate vit.pth experiment=paper_basic dataset.root=imagenet

Keys for a run
{moved}
Keys for a file
  model=NAME, dataset=NAME     and the other keys of `early-late train --help`
  --config-dir RUN             take them from a run's folder
"""

PRUNE = """\
Usage: early-late prune RUN... [key=value ...]

Remove units from the last hidden layer of finished runs, by three methods, and
draw accuracy against the units kept. It suits model=mlp and model=cnn.

Examples
  early-late prune outputs/late
  early-late prune outputs/early outputs/late draws=10

Keys
  draws=30                     how often the random methods are repeated
  output_dir=DIR               where results go, if not under outputs/
{moved}"""

SHARED_KEYS = """\
  output_dir=null              where results go; null: a folder under outputs/
  dry_run=false                only check, list the runs and estimate the time
  ignore_code_changes=false    carry on or reuse runs that differ only in code
"""

OPTIONS = """
Options
  --cfg job                    print every key with its value, and stop
  --config-dir DIR             your own YAML files; --config-name NAME picks one
  hydra/launcher=NAME          for many runs: joblib (default), submitit_slurm,
                               submitit_local

Run the same command again to resume it.
"""

MOVED = """\
  dataset.root=DIR             where the run's images are now, if they moved
  dataset.path=FILE            the same for a table, arrays or text
  device=auto                  or cpu, cuda, cuda:N, mps
"""

PAGES = {
    "train": TRAIN,
    "sweep": SWEEP,
    "diagnose": DIAGNOSE,
    "report": REPORT,
    "evaluate": EVALUATE,
    "prune": PRUNE,
}


def help_for(command: str) -> str:
    """The overview, unless `command` is one."""
    return PAGES.get(command, OVERVIEW).format(
        groups="\n".join(_options_of(group) for group in GROUPS if group != "study"),
        studies=_options_of("study"),
        shared_keys=SHARED_KEYS,
        options=OPTIONS,
        moved=MOVED,
    )


def _options_of(group: str) -> str:
    return textwrap.fill(
        ", ".join(packaged_options(group)),
        80,
        initial_indent=f"  {group + '=':13}",
        subsequent_indent=" " * 15,
    )
