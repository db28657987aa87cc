"""The command line. torch is imported only once a command needs it, so --help is quick."""

import argparse
import atexit
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import hydra
from hydra._internal.utils import get_args_parser
from hydra.types import RunMode

from early_late import __version__
from early_late.base.errors import Stopped, UserError
from early_late.cli.help import PAGES, help_for
from early_late.config.compose import Composer
from early_late.config.overrides import key_of, quote_text
from early_late.launch import pool
from early_late.store.migrations.records import upgrade_config

if TYPE_CHECKING:
    from early_late.studies.recipe import Recipe

# What every worker needs. torch's optimizers import the last.
PRELOADS = ("early_late.launch.runner", "early_late.store.hashes:our_code", "torch._dynamo")


def main() -> NoReturn:
    # Files are written atomically, so until training takes over the signals, dying is safe.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # torch's idle threads would otherwise spin for milliseconds, on cores that other runs need.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    gc.set_threshold(100_000)  # importing torch sets off a great many needless collections
    atexit.register(_skip_last_collection)  # now, so that it comes after the user's own handlers
    sys.exit(run(sys.argv[1:]))


def _skip_last_collection() -> None:
    """It takes over a second. Triton would print what it left as leaks, so close stderr too."""
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def run(arguments: list[str]) -> int:
    try:
        return _dispatch(arguments)
    except Stopped as stopped:
        _complain("Stopped, and saved. Run the same command to carry on.")
        return 128 + (stopped.args[0] or signal.SIGTERM)
    except UserError as error:
        _complain(f"Error: {error}")
    except OSError as error:
        _complain(f"Error: {error}. Fix that, and run the same command again.")
    return 1


def parse(arguments: list[str]) -> argparse.Namespace:
    """Hydra's own flags, which here may stand anywhere among the overrides, and any script."""

    def refuse(message: str) -> NoReturn:
        raise UserError(f"{message}. Settings are written key=value; see early-late --help.")

    end = arguments.index("--") if "--" in arguments else len(arguments)
    parser: Any = get_args_parser()
    parser.error = refuse
    flags = parser.parse_intermixed_args(arguments[:end])
    flags.script = arguments[end + 1 :]
    if end < len(arguments) and not flags.script:
        raise UserError("After --, give the command that trains, as in `-- python train.py`.")
    if flags.experimental_rerun:
        refuse("To run a run again, give its folder as --config-dir")
    return flags


def _dispatch(arguments: list[str]) -> int:
    if "--version" in arguments[:2]:  # the parser would print Hydra's
        print(f"early-late {__version__}")
        return 0
    flags = parse(arguments)
    # The shell's completion calls us without a command.
    words = ["train", *flags.overrides] if flags.shell_completion else flags.overrides
    command, *flags.overrides = words or [""]
    if flags.help or not arguments:
        print(help_for(command), end="")
        return 0
    if command not in PAGES:
        raise UserError(f"Start with a command, not {command!r}: {', '.join(PAGES)}.")
    if flags.multirun and command != "train":
        raise UserError(f"-m goes with train only. Remove it from {command}.")
    if flags.script and command not in ("sweep", "diagnose"):
        raise UserError(f"{command} runs no script. Use `early-late sweep -- ...`, or diagnose.")
    if command in ("report", "evaluate", "prune"):
        return _on_folders(command, flags.overrides, flags)
    if flags.cfg or flags.info or flags.hydra_help or flags.shell_completion:
        return _ask_hydra(_composer(flags.overrides, flags), flags)
    with closing(pool):
        if (command != "train" or flags.multirun) and "torch" not in sys.modules:
            pool.start(*([] if flags.script else PRELOADS))  # the workers load torch while we do
        composer = composer_for(command, flags)
        if command != "train":
            return _load(command)(recipe_for(command, composer, flags))
        return _load(command)(composer, _is_multirun(composer, flags))


def composer_for(command: str, flags: argparse.Namespace) -> Composer:
    _refuse_misplaced(command, flags.overrides)
    composer = _composer(flags.overrides, flags)
    if not _is_multirun(composer, flags):
        if command == "train" and "hydra/launcher" in map(key_of, flags.overrides):
            raise UserError("A launcher runs only a multirun. Add -m.")
        composer.config()  # before torch is imported, so that a typo is refused at once
    return composer


def recipe_for(command: str, composer: Composer, flags: argparse.Namespace) -> "Recipe":
    """For sweep and diagnose: the user's script, or else our trainer."""
    if flags.script:
        from early_late.integrations.own_loop.recipe import ScriptRecipe

        return ScriptRecipe(composer, command, flags.script)
    from early_late.studies.trainer_recipe import TrainerRecipe

    return TrainerRecipe(composer, flags.overrides, uses_study=command == "sweep")


def _composer(words: list[str], flags: argparse.Namespace) -> Composer:
    folder = flags.config_dir or flags.config_path
    overrides = [quote_text(word, flags.multirun) for word in words]
    return Composer(overrides, Path(folder) if folder else None, flags.config_name, upgrade_config)


def _is_multirun(composer: Composer, flags: argparse.Namespace) -> bool:
    return flags.multirun or composer.raw.hydra.mode == RunMode.MULTIRUN


def _refuse_misplaced(command: str, words: list[str]) -> None:
    """A file may serve several commands, but an override for another command is a slip."""
    for key in map(key_of, words):
        owner = {"study": "sweep", "diagnose": "diagnose"}.get(key.partition(".")[0], command)
        if owner != command:
            raise UserError(f"{key} has no effect on {command}. Use early-late {owner}.")


def _load(command: str) -> Callable[..., int]:
    """Each command is the function of its name, in the file of its name."""
    return getattr(import_module(f"early_late.cli.{command}"), command)


def _ask_hydra(composer: Composer, flags: argparse.Namespace) -> int:
    """Hydra answers the flags that only describe the config."""
    passed = []
    if not flags.shell_completion and composer.raw.hydra.runtime.choices.get("adapted"):
        passed.append("adapted=defaults")
    for name in ("cfg", "package", "info", "resolve", "hydra_help", "shell_completion"):
        if value := getattr(flags, name):
            passed += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    with composer.hydra_arguments() as (folder, name, overrides):
        sys.argv[1:] = [*overrides, *passed]
        hydra.main(str(folder), name)(lambda config: None)()
    return 0


def _on_folders(command: str, words: list[str], flags: argparse.Namespace) -> int:
    # Run folders may have an equals sign in their names.
    paths = [Path(w).expanduser() for w in words if "=" not in w or Path(w).expanduser().exists()]
    settings = dict(w.split("=", 1) for w in words if Path(w).expanduser() not in paths)
    if command == "evaluate" and len(paths) != 1:
        raise UserError("evaluate takes one run's folder or file of weights, as in outputs/NAME.")
    if not paths:
        raise UserError(f"{command} takes one folder or more, as in outputs/NAME.")
    if command == "evaluate":
        return _load(command)(paths[0], _composer(_overrides(settings), flags))
    if command == "report":
        return _load(command)(paths, settings)
    output_dir = settings.pop("output_dir", None)
    draws = settings.pop("draws", "30")
    if not draws.isdecimal():
        raise UserError(f"draws must be a whole number, not {draws!r}.")
    return _load(command)(paths, _overrides(settings), output_dir, int(draws))


def _overrides(settings: dict[str, str]) -> list[str]:
    return [quote_text(f"{key}={value}") for key, value in settings.items()]


def _complain(message: str) -> None:
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        traceback.print_exc()
    print(message, file=sys.stderr)
