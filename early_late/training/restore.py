"""Open a finished run again, from its folder alone."""

from dataclasses import replace
from pathlib import Path

from early_late.config.compose import Composer
from early_late.config.overrides import key_of
from early_late.data.load import load_data
from early_late.errors import UserError
from early_late.runs.checkpoint import load_checkpoint
from early_late.runs.folder import RunFolder
from early_late.runs.identity import differences
from early_late.training.feed import Feed
from early_late.training.loop import Trainer
from early_late.training.prepare import prepare
from early_late.training.world import World, pick_device


def restore(path: Path, overrides: list[str]) -> Trainer:
    """`overrides` say where the data has moved to, or choose a device."""
    folder = RunFolder(path)
    description = folder.description()
    if not description:
        raise UserError(f"{path} is not a run's folder. In a sweep, the runs are under runs/.")
    status = folder.summary()["status"]
    if status != "finished":
        advice = "" if status == "diverged" else " Run its train command again to finish it."
        raise UserError(f"The run in {path} is {status}, not finished.{advice}")
    if not (path / "config.yaml").is_file():
        raise UserError(f"{path / 'config.yaml'} is missing. Restore it from a copy.")
    checkpoint = load_checkpoint(folder.checkpoint)

    config = Composer(["device=auto", *overrides], path).config()
    # The checkpoint replaces the starting weights, so their source may be gone.
    config.model["checkpoint"] = None
    if config.model["_target_"].endswith("zoo.from_timm"):
        config.model["pretrained"] = False
    run = replace(prepare(config), folder=folder)
    # Only what is used here must match, so that older releases' runs keep opening.
    then, now = (
        {key: identity.get(key) for key in ("data", "model_source", *map(key_of, overrides))}
        for identity in (description["identity"], run.identity)
    )
    if then != now:
        raise UserError(
            f"This differs from what {path} was trained with, in {differences(then, now)}.\n"
            "Restore it. If the data has moved, add dataset.root=... or dataset.path=..."
        )
    world = World(pick_device(config.device))
    trainer = Trainer([run], Feed(run, load_data(run.config.dataset), world))
    trainer.restore(0, checkpoint)
    return trainer
