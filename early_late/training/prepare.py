"""From a config to a RunSpec: fill in what depends on the data, and refuse what cannot work."""

import copy
import math
from dataclasses import fields
from pathlib import Path

from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.config.adapted import is_pretrained
from early_late.config.schema import Config
from early_late.config.settings import walk
from early_late.data.run_data import Data, EarlierSplit, data_of, follows_todays_rules
from early_late.models.build import label_of, memory_bytes
from early_late.models.needs import fill_in_needs
from early_late.models.setup import model_of
from early_late.models.trial import check_fit, explaining_failures, try_model
from early_late.store import hashes
from early_late.store.folder import RunFolder
from early_late.store.migrations.data import earlier_reading
from early_late.training import prepare_parts
from early_late.training.devices import process_count
from early_late.training.precision import automatic_precision
from early_late.training.probe import fill_in_probe
from early_late.training.spec import RunSpec

DEFAULT_EPOCHS = 12
ENOUGH_STEPS = 1000  # what a small set gets when `epochs` is left open
FINETUNING_EPOCHS, FINETUNING_STEPS, FINETUNING_BATCH = 5, 100, 32
POINTS_IN_A_CURVE = 4  # the fewest, when `eval_every` is left open
MAX_STEPS = 100_000_000


def prepare(
    config: Config, gpu_on_cluster: bool | None = None, for_training: bool = True
) -> RunSpec:
    """Fill in the defaults that depend on the data, and try the model.

    `gpu_on_cluster` is None for a run on this machine, whose devices we can see. A model that
    will only be evaluated need not pass the trial.
    """
    hashes.our_code()  # hashed now, in case a file is saved while the data loads
    earlier_split = _earlier_split(config)
    ignores_code_changes = getattr(config, "ignore_code_changes", False)
    run_keys = {key.name: getattr(config, key.name) for key in fields(Config)}
    config = copy.deepcopy(Config(**run_keys))  # without the keys that steer a command
    _make_paths_absolute(config)
    if config.gde.enabled is None:
        config.gde.enabled = True
    if precision_was_auto := config.precision == "auto":
        config.precision = automatic_precision(config, gpu_on_cluster)
    unused_keys = prepare_parts.unused_keys(config)

    data = data_of(config, earlier_split)
    _check_augmentation(config, data)
    notes = list(data.notes)
    if (config.batch_size or 0) > len(data.train):
        notes.append(f"batch_size is lowered to the {len(data.train):,} training examples.")
    batch_size = config.batch_size = _batch_size(config, len(data.train))
    config.accumulation_steps = _micro_batches(config, data, batch_size)
    steps_per_epoch = len(data.train) // batch_size  # the last short batch is dropped
    epochs = config.epochs = _epochs(config, data, steps_per_epoch)
    if config.eval_every is None:
        config.eval_every = min(1.0, epochs / POINTS_IN_A_CURVE)
    config.warmup_epochs = _warmup_epochs(config, epochs)
    rate_at = prepare_parts.schedule(config, epochs, steps_per_epoch)
    if follows_todays_rules(earlier_split):
        with explaining_failures(config, data):
            notes += fill_in_needs(config, data)
        data = data_of(config, earlier_split)
    notes.append(_describe_size(config, data, steps_per_epoch))
    task, metrics = prepare_parts.task(config, data)
    with explaining_failures(config, data):
        if for_training:
            model = try_model(config, data, task, notes)
        else:
            model = model_of(config, data)
            check_fit(config, data, task, model)
    prepare_parts.fill_in_optimizer(config, model, data)
    prepare_parts.check_optimizer(config, model)
    fill_in_probe(config, data, model, epochs * steps_per_epoch)
    if is_pretrained(config.model):
        notes.append(_describe_finetuning(config))
    if config.ema_decay:
        left = config.ema_decay ** (epochs * steps_per_epoch)
        notes.append(
            "Loss and metrics are those of the weights' moving average. In the end, "
            f"{left:.0%} of it is still the starting weights."
        )
    files = hashes.source_files(config, model)
    return RunSpec(
        config=config,
        label=label_of(config.model),
        task=task,
        metrics=metrics,
        epochs=epochs,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        rate_at=rate_at,
        unused_keys=unused_keys,
        source_files=files,
        hashes=hashes.hashes_of(config, data, files),
        trivial=prepare_parts.trivial_predictor(task, metrics, data),
        parameter_count=sum(parameter.numel() for parameter in model.parameters()),
        notes=notes,
        earlier_split=earlier_split,
        ignores_code_changes=ignores_code_changes,
        precision_was_auto=precision_was_auto,
    )


def _make_paths_absolute(config: Config) -> None:
    def absolute(path: str | None) -> str | None:
        if not path or path.startswith("package:"):
            return path
        return str(Path(path).expanduser().absolute())

    for _, entry, section in walk(config):
        if entry.metadata.get("text") == "path" and entry.metadata["argument"]:
            setattr(section, entry.name, absolute(getattr(section, entry.name)))
    config.model["checkpoint"] = absolute(config.model.get("checkpoint"))
    if folder := hashes.local_weights(config):
        config.model[hashes.LOCAL_WEIGHTS_KEY] = str(folder.absolute())


def _earlier_split(config: Config) -> EarlierSplit | None:
    if not (output_dir := getattr(config, "output_dir", None)):
        return None
    folder = RunFolder(output_path(output_dir))
    if folder.split.exists():
        return EarlierSplit(folder.split)
    return earlier_reading(config.dataset, folder.description())


def _check_augmentation(config: Config, data: Data) -> None:
    dataset, differs = config.dataset, config.augment.crop or config.augment.randaugment
    if dataset.paper_augmentation and dataset.stream is False and differs:
        raise UserError(
            "The paper's augmentation works on the files. Remove dataset.stream=false, or add "
            "dataset.paper_augmentation=false."
        )
    allowed = ["paper_randaugment"]  # alone, it does nothing
    if data.source.task == "classification" and not config.dataset._target_:
        allowed += ["mixup", "cutmix"] if data.train.holds_pixels else ["mixup"]
    if data.train.holds_pixels and data.targets[0].ndim <= 2:  # a field would have to move along
        allowed += ["crop", "flip", "randaugment", "erase"]
    refused = [key for key, value in vars(config.augment).items() if value and key not in allowed]
    if refused:
        raise UserError(
            f"augment.{refused[0]} does not suit this data and task. Remove it; a Dataset of your "
            "own can apply any transform."
        )


def _batch_size(config: Config, examples: int) -> int:
    largest = FINETUNING_BATCH if is_pretrained(config.model) else 256
    default = min(largest, max(16, examples // 8))
    return min(config.batch_size or default, examples)


def _micro_batches(config: Config, data: Data, batch_size: int) -> int:
    parts = config.accumulation_steps
    if config.max_piece_size:
        parts = math.ceil(batch_size / (config.max_piece_size * process_count()))
    if parts > batch_size:
        raise UserError(f"accumulation_steps must be at most the batch size, {batch_size}.")
    at_once = batch_size // parts // process_count()
    needed = 4 * at_once * math.prod(data.train.shape)
    if needed > memory_bytes():
        raise UserError(
            f"The inputs of one batch take {needed / 1e9:,.0f} GB, more than this machine has. "
            "Lower dataset.image_size or batch_size, or raise accumulation_steps."
        )
    return parts


def _epochs(config: Config, data: Data, steps_per_epoch: int) -> int:
    fewest, steps = DEFAULT_EPOCHS, ENOUGH_STEPS
    if is_pretrained(config.model):
        fewest, steps = FINETUNING_EPOCHS, FINETUNING_STEPS
    if data.source.task == "language":
        fewest = 1
    epochs = config.epochs or max(fewest, math.ceil(steps / steps_per_epoch))
    if epochs * steps_per_epoch > MAX_STEPS:
        raise UserError(f"epochs={epochs} is over the limit of {MAX_STEPS:,} steps. Lower it.")
    return epochs


def _warmup_epochs(config: Config, epochs: int) -> float:
    if config.warmup_epochs is None:
        return prepare_parts.share_of(epochs, config.warmup_share)
    if config.warmup_epochs >= epochs:
        raise UserError(
            f"warmup_epochs={config.warmup_epochs:g} must be below epochs={epochs}. Lower it, or "
            "give a share of the run, as in warmup_share=0.17."
        )
    return config.warmup_epochs


def _describe_size(config: Config, data: Data, steps_per_epoch: int) -> str:
    classes = len(data.train.classes)
    goal = f"{classes:,} classes" if classes else f"for {data.source.task}"
    return (
        f"{config.dataset.name}: {len(data.train):,} training and {len(data.held_out):,} "
        f"{config.dataset.evaluate_on} examples, {goal}.\n"
        f"{config.epochs} epochs of {steps_per_epoch:,} steps at batch {config.batch_size}."
    )


def _describe_finetuning(config: Config) -> str:
    dataset, lr = config.dataset, config.optimizer.lr
    statistics = f", dataset.mean={dataset.mean}, dataset.std={dataset.std}" if dataset.mean else ""
    return f"Fine-tuning with optimizer.lr={lr:g}, epochs={config.epochs}{statistics}."
