"""`early-late evaluate`: measure a finished run again, or a file of weights. It writes nothing."""

from pathlib import Path

from early_late.base.console import say, show_notes, show_table
from early_late.base.errors import UserError
from early_late.config.compose import Composer
from early_late.data.run_data import data_of
from early_late.finished.reopen import evaluate_alone, reopen
from early_late.models.setup import model_of
from early_late.models.weights import load_weights, read_weights
from early_late.tasks.classification import TOP_5
from early_late.training.batches import Loader
from early_late.training.devices import Ranks, pick_device
from early_late.training.log import show_metrics
from early_late.training.prepare import prepare
from early_late.training.spec import RunSpec


def evaluate(path: Path, composer: Composer) -> int:
    if path.is_file():
        return _evaluate_file(path, composer)
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run's folder or a file of weights.")
    _, loader, metrics = reopen(path, composer.overrides)
    run, metric = loader.run, loader.run.metric
    if run.config.ema_decay:
        say("Loss and metrics are those of the weights' moving average.")
    show_metrics(metrics, run)
    recorded = metric.spell(run.folder.summary()[metric.column()])
    say(f"Training recorded a {run.config.dataset.evaluate_on} {metric.label} of {recorded}.")
    return 0


def _evaluate_file(path: Path, composer: Composer) -> int:
    """The model and the data are chosen as for `train`."""
    weights, ema = read_weights(path)
    columns = {"Weights": weights} if ema is None else {"Weights": weights, "Their EMA": ema}
    run = _run_to_evaluate(composer)
    show_notes(run.data.notes)
    loader = Loader(run, run.data, Ranks(pick_device(run.config.device)))
    rows = [[metric.title] for metric in run.metrics]
    model = model_of(run.config, run.data)
    for stored in columns.values():
        if other_head := load_weights(model, stored, path):
            raise UserError(f"{other_head}\nChoose the dataset that it was trained on.")
        scores = evaluate_alone(model, loader, ["test"])["test"]
        for row, metric in zip(rows, run.metrics, strict=True):
            row.append(metric.spell(scores[metric.name].mean(dtype=float)))
    dataset = run.config.dataset
    examples = f"{len(loader.data.held_out):,} {dataset.evaluate_on} examples"
    say(f"{run.label} with {path.name}, on {examples} of {dataset.name}:")
    show_table(["Dropout off", *columns], rows)
    return 0


def _run_to_evaluate(composer: Composer) -> RunSpec:
    config = composer.config({"schedule": "none", "gde.enabled": False, "model.checkpoint": None})
    has_top_5 = len(data_of(config).train.classes) > 5 and config.task._target_ is None
    if has_top_5 and config.task.metric in (None, "accuracy"):
        config.task.metric = TOP_5.name  # accuracy is always measured too
    return prepare(config, for_training=False)
