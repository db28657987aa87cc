"""Every config key, with its type, meaning and check. The values of a recipe are in conf/."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from early_late.base.errors import UserError
from early_late.config.settings import (
    BELOW_ONE,
    FRACTION,
    MISSING,
    NOT_NEGATIVE,
    POSITIVE,
    UP_TO_ONE,
    Part,
    Rule,
    argument,
    between,
    check_rules,
    one_of,
    setting,
)
from early_late.dropout.schedules import KINDS, SHAPES

MAX_DEPTH = 2000
MAX_RUNS = 10_000  # of one command
MAX_POINTS = 10_000  # at which a run measures gradients
# Each duration in epochs, and the share of the run that stands in where it is null.
SHARE_KEYS = {"schedule.cutoff_epoch": "schedule.cutoff_share", "warmup_epochs": "warmup_share"}
# Each key that overrules another, unless it is null.
OVERRULING_KEYS = SHARE_KEYS | {"max_piece_size": "accumulation_steps", "gde.every": "gde.points"}
COUNT_OR_ALL = Rule(
    "a number of examples above 0, or all",
    lambda value: value == "all" or (type(value) is int and value > 0),
)
SEEDS = between(1, 1000)
# Where the data lies and how to read it. A run's identity has a hash of what was read instead.
reading = partial(argument, in_identity=False)
COMMAND_KEYS = ("output_dir", "dry_run", "ignore_code_changes")  # they belong to no single run
PARTS = ("dataset", "task", "optimizer", "schedule")
PROBABILITY = Rule("the probability of dropping: at least 0 and below 1", BELOW_ONE.holds)
# Every model has these keys. Its others are in its YAML file.
MODEL_KEYS = {
    "model._target_": "The class or function that builds the model.",
    "model.label": "Its name in folders and tables.",
    "model.checkpoint": "Starting weights: a `state_dict`, alone or under `model` or `state_dict`.",
}


@dataclass
class DatasetConfig(Part):
    OUR_TARGET = "early_late.data.datasets.{name}"
    evaluate_on: str = setting("test", "Or `validation`.", one_of("test", "validation"))
    train_size: int | None = setting(None, "Train on only this many examples.", POSITIVE)
    train_eval_size: int | None = setting(None, "Examples for the train metrics.", POSITIVE)
    split_seed: int = setting(0, "Of our splits; the same for every `seed`.", NOT_NEGATIVE)
    cache: str = setting(
        "~/.cache/early-late",
        "Downloads and decoded folders. Safe to delete.",
        in_identity=False,
        text="path",
    )
    mean: list[float] | None = setting(
        None, "By channel, for pixels from 0 to 1. Null: the training split's.", NOT_NEGATIVE
    )
    std: list[float] | None = setting(None, "As `dataset.mean`; give both or neither.", POSITIVE)
    pad_id: int | None = argument(
        None, "Pads a Dataset's token ids. Null: the model's own, or 0.", NOT_NEGATIVE
    )
    scale_targets: bool | None = setting(
        None, "Standardise regression targets. Null: unless the model's outputs are bounded."
    )
    test_fraction: float = argument(
        0.2, "Held out if there is no test split. Tables: 0.3; text: 0.1.", FRACTION
    )
    split: str | None = argument(
        None, "`random`, `ordered` or `group`. Null: `random`, unless that may leak."
    )
    group: str | None = argument(None, "The column or array for `split=group`.", text="name")
    allow_copies: bool | None = reading(False, "Treat copies as separate examples.")

    # Image folders
    root: str | None = reading(None, "The folder of images.", text="path")
    image_size: int | None = argument(32, "Resize and crop to this square.", between(1, 4096))
    channels: int | None = argument(3, "Or 1, for grey.", one_of(1, 3))
    crop_fraction: float | None = argument(1.0, "The share of the shorter side kept.", UP_TO_ONE)
    stream: bool | None = reading(None, "Stream images instead of caching. Null: above 1 GiB.")
    paper_augmentation: bool | None = reading(False, "Stream, and augment as the paper does.")
    workers: int | None = reading(
        None,
        "Loading processes. Null: one a thread, up to 16; for a Dataset on a CPU, none.",
        between(0, 1000),
    )

    # Tables. Arrays and text have a path too.
    path: str | None = reading(None, "The table, arrays or text.", text="path")
    test_path: str | None = reading(None, "A second file, as the test split.", text="path")
    target: str | None = argument(None, "The column to predict.", text="name")
    features: list[str] | None = argument(None, "Input columns. Null: all others.", text="names")
    exclude: list[str] | None = argument(None, "Columns to leave out.", text="names")
    categorical: list[str] | None = argument(None, "Numeric columns to one-hot.", text="names")
    match_case: bool | None = reading(None, "Whether `Aa` and `aa` are two categories.")
    missing: list[str] | None = reading(
        None, "Words for a gap. Null: `NA`, `N/A`, `NaN`, `?` and the like.", text="names"
    )
    header: bool | None = reading(True, "False names the columns 0, 1 and so on.")
    separator: str | None = reading(",", "One character, or `tab`.", text="name")
    decimal: str | None = reading(".", "The decimal mark.", text="name")
    thousands: str | None = reading(None, "The thousands mark, `space` or `none`.", text="name")
    skip_rows: int | None = reading(0, "Lines above the header.", NOT_NEGATIVE)
    encoding: str | None = reading("utf-8", "Of the file.")

    # Text
    context: int | None = argument(32, "Bytes in a window of text.", between(1, 1_000_000))


@dataclass
class TaskConfig(Part):
    OUR_TARGET = "early_late.tasks.{name}.{Name}"
    name: str = setting("", "Set by the group, or else by the dataset.")
    metric: str | None = setting(None, "What is compared. Null: `accuracy`, `mse` or `loss`.")
    class_weights: Any = argument(None, "In the training loss: `balanced`, or one a class.")


@dataclass
class OptimizerConfig(Part):
    """A null takes the optimizer's own default."""

    OUR_TARGET = "early_late.training.optimizer.{name}"
    lr: float | None = argument(None, "The peak, after a linear warm-up.", POSITIVE)
    min_lr: float = setting(1e-6, "Where the decay ends.", NOT_NEGATIVE)
    decay: str = setting(
        "cosine",
        "After the warm-up. Or `linear`, `constant`.",
        one_of("cosine", "linear", "constant"),
    )
    weight_decay: float | None = argument(
        None, "Not on 1-D parameters, position embeddings or the class token.", NOT_NEGATIVE
    )
    betas: list[float] | None = argument(None, "Null: the optimizer's own.", BELOW_ONE)
    eps: float | None = argument(None, "Null: the optimizer's own.", POSITIVE)
    momentum: float | None = argument(None, "Null: the optimizer's own.", BELOW_ONE)
    freeze: list[str] | None = setting(
        None, "Layers or parameters that do not train: names or wildcards.", text="names"
    )
    layer_decay: float | None = setting(None, "A layer's lr, as a share of the next's.", UP_TO_ONE)


@dataclass
class ScheduleConfig(Part):
    """Every schedule accepts these keys, so that a grid over schedules can set them."""

    OUR_TARGET = "early_late.dropout.schedules.{name}"
    cutoff_epoch: float | None = setting(
        None,
        "Where early dropout ends or late dropout begins. Null: `schedule.cutoff_share`.",
        NOT_NEGATIVE,
    )
    cutoff_share: float = setting(
        1 / 6,
        "The cutoff as a share of the run. Set alone, it clears an inherited `cutoff_epoch`.",
        BELOW_ONE,
        in_identity=False,
    )
    shape: str = argument("linear", "Of early dropout. Or `constant`, `cosine`.", one_of(*SHAPES))


@dataclass
class DropoutConfig:
    rate: float = setting(MISSING, "The peak probability of dropping.", PROBABILITY)
    kind: str = setting(
        "dropout", "Or `stochastic_depth`, `drop_connect`, `input`.", one_of(*KINDS)
    )
    include: list[str] = setting([], "Layers, by name or wildcard. Empty: all.", text="names")
    exclude: list[str] = setting([], "Layers that drop nothing.", text="names")


@dataclass
class AugmentConfig:
    crop: bool = setting(
        False,
        "Shift by up to an eighth of the side; with `dataset.paper_augmentation`, a resized crop.",
    )
    flip: bool = setting(False, "Flip horizontally.")
    randaugment: int = setting(0, "RandAugment's magnitude, up to 10.", between(0, 10))
    paper_randaugment: bool = setting(False, "Use timm's RandAugment: stronger and slower.")
    erase: float = setting(0.0, "The probability of random erasing.", between(0, 1))
    mixup: float = setting(0.0, "Mixup's alpha.", NOT_NEGATIVE)
    cutmix: float = setting(0.0, "CutMix's alpha. With both, each batch gets one.", NOT_NEGATIVE)


@dataclass
class ProbeConfig:
    """The gradient measurements. training/probe.py fills in the null sizes."""

    enabled: bool | None = setting(
        None, "Measure gradients. Null: in `train`, and a sweep's first seed."
    )
    points: int | None = setting(
        None,
        "Log-spaced steps to measure at. Null: 10, or fewer if costly. Set alone, it clears an "
        "inherited `gde.every`.",
        between(2, MAX_POINTS),
    )
    every: int | None = setting(
        None, "Measure at even intervals of so many steps instead.", POSITIVE
    )
    batches: int | None = setting(
        None, "Mini-batches at each point. Null: 16, or fewer if costly.", between(2, 10_000)
    )
    reference_size: Any = setting(
        None,
        "Examples for the whole-set gradient, or `all`. Null: all if cheap, else a sample.",
        COUNT_OR_ALL,
    )
    cosine: bool = setting(False, "Log the cosine between whole-set gradients one step apart.")
    by_layer: bool = setting(False, "Also measure each layer's GDE and share of the gradient.")


@dataclass
class Config:
    """One run."""

    model: dict[str, Any] = field(default_factory=dict)  # MODEL_KEYS, and the model's own options
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    dropout: DropoutConfig = field(default_factory=DropoutConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    gde: ProbeConfig = field(default_factory=ProbeConfig)
    epochs: int | None = setting(
        None, "Null, the default for your own data: 12, or enough for 1,000 steps.", POSITIVE
    )
    batch_size: int | None = setting(
        None,
        "Of one update, over all processes; at most the training set. The last short batch is "
        "dropped. Null, the default for your own data: an eighth of the set, within 16 to 256.",
        POSITIVE,
    )
    warmup_epochs: float | None = setting(None, "The warm-up. Null: `warmup_share`.", NOT_NEGATIVE)
    warmup_share: float = setting(
        1 / 6,
        "The warm-up as a share of the run. Set alone, it clears an inherited `warmup_epochs`.",
        BELOW_ONE,
        in_identity=False,
    )
    warmup_from_zero: bool = setting(False, "Start at a learning rate of 0, as the paper does.")
    label_smoothing: float = setting(0.0, "In the training loss only.", BELOW_ONE)
    accumulation_steps: int = setting(
        1, "Micro-batches in a batch. Set alone, it clears an inherited `max_piece_size`.", POSITIVE
    )
    max_piece_size: int | None = setting(
        None, "The largest micro-batch in one process. It sets `accumulation_steps`.", POSITIVE
    )
    clip_grad_norm: float | None = setting(None, "The largest L2 norm of a gradient.", POSITIVE)
    ema_decay: float | None = setting(None, "Evaluate a moving average of the weights.", FRACTION)
    eval_every: float | None = setting(
        1.0, "In epochs. Null: 1, or a quarter of a shorter run.", POSITIVE
    )
    seed: int = setting(0, "Fixes initial weights, batches and augmentation.", NOT_NEGATIVE)
    device: str = setting("auto", "Or `cpu`, `cuda`, `cuda:N`, `mps`.", in_identity=False)
    precision: str = setting(
        "auto",
        "Or `fp32`, `tf32`, `bf16`. `auto` is bf16 on GPUs that have it, except for MLPs.",
        one_of("auto", "fp32", "tf32", "bf16"),
    )
    compile: bool = setting(False, "Use `torch.compile`.")
    threads: int | None = setting(
        None, "Null: the run's share of the cores.", between(1, 4096), in_identity=False
    )
    checkpoint_minutes: float = setting(
        5.0, "The longest gap between checkpoints.", NOT_NEGATIVE, in_identity=False
    )

    @property
    def dropout_kind(self) -> str:
        """The kind that the model is built for. Without a schedule, dropout.kind has no say."""
        return "dropout" if self.schedule.name == "none" else self.dropout.kind

    def check(self) -> None:
        """What needs nothing but the config. training/prepare.py checks what needs the data."""
        check_rules(self)
        if (self.dataset.mean is None) != (self.dataset.std is None):
            raise UserError("Give both dataset.mean and dataset.std, or neither.")
        betas = self.optimizer.betas
        if self.optimizer.name == "adamw" and betas is not None and len(betas) != 2:
            raise UserError("optimizer.betas takes two numbers, as in optimizer.betas=[0.9,0.999].")
        if self.optimizer.name == "sgd":
            self.optimizer.betas = None  # ignored, so that a grid over both optimizers can set them
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise UserError(f"device={self.device} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
        if not self.model.get("_target_"):
            raise UserError("No model is chosen. Use model=mlp, or model._target_=my_file.MyNet.")
        # Models make lists of this length before their first layer, where size_limit steps in.
        for key in ("depth", "depths"):
            value = self.model.get(key)
            depths = value if isinstance(value, list) else [value]
            if any(isinstance(depth, int) and depth > MAX_DEPTH for depth in depths):
                raise UserError(f"model.{key} is over the limit of {MAX_DEPTH:,} layers. Lower it.")

    def as_tree(self) -> dict[str, Any]:
        """As it is written in YAML, where a part's options stand beside its other keys."""
        tree = asdict(self)
        for part in PARTS:
            tree[part].update(tree[part].pop("options"))
        return tree


@dataclass
class StudyConfig:
    name: str = setting(MISSING, "Names the folder and figure; by default, the file's name.")
    key: str | None = setting(None, "The key or group that varies.")
    values: list[Any] | None = setting(None, "The values of `study.key`.")
    shares: list[float] | None = setting(None, "Default values, as shares of `epochs`.", BELOW_ONE)
    lr_factors: list[float] = setting(
        [0.25, 0.5, 1.0, 2.0, 4.0, 8.0], "For your own loop, the values of `study=lr`.", POSITIVE
    )
    second_key: str | None = setting(None, "A second key, for a grid over both.")
    second_values: list[Any] | None = setting(None, "The values of `study.second_key`.")
    schedules: list[str] | None = setting(
        None, "Each runs at every value. Null: the recipe's, or `early` if that is a reference."
    )
    references: list[str] = setting(["none"], "The schedules to compare with.")
    seeds: int = setting(10, "For each arm, counted from `seed`.", SEEDS)
    metric: str = setting(
        "final", "The epoch to compare at. Or `best`, which flatters.", one_of("final", "best")
    )
    tune_key: str | None = setting(None, "Each arm tunes this key on validation data.")
    tune_values: list[Any] | None = setting(None, "The values to try. Null: `study.values`.")
    tune_seeds: int = setting(5, "For tuning, counted from `seed` + 1000.", SEEDS)
    skip_unfit: bool = setting(False, "Leave out values that the model or data cannot take.")
    scale_lr: bool = setting(False, "Scale `optimizer.lr` with `batch_size`.")
    probe_points: int | None = setting(
        None,
        "Measure every seed's gradients at this many steps, with `gde.cosine`, against the whole "
        "set. Your own `gde` keys win.",
        between(2, MAX_POINTS),
    )
    experiment: str | None = setting(None, "The recipe to use if you name none.")


@dataclass
class DiagnoseConfig:
    seeds: int = setting(6, "The most to find the regime, and those to confirm.", between(2, 1000))
    search_seeds: int = setting(3, "For the candidates that lead after one seed.", SEEDS)
    max_runs: int | None = setting(
        None, "A cap, finished runs included: at least 10, or 8 without tuning.", POSITIVE
    )
    cutoff_shares: list[float] = setting(
        [1 / 12, 1 / 6, 1 / 2], "The cutoffs to try, as shares of the run.", FRACTION
    )
    rate_factors: list[float] = setting([1.0, 2.0], "Times `dropout.rate`, up to 0.9.", POSITIVE)
    lr_factors: list[float] = setting(
        [1 / 3, 3.0], "Times `optimizer.lr`. `[]` turns tuning off.", POSITIVE
    )

    @property
    def tunes_lr(self) -> bool:
        return any(factor != 1 for factor in self.lr_factors)


@dataclass
class CommandConfig(Config):
    """A run, and what the command does with it."""

    study: StudyConfig = field(default_factory=StudyConfig)
    diagnose: DiagnoseConfig = field(default_factory=DiagnoseConfig)
    output_dir: str | None = setting(None, "Where results go. Null: under `outputs/`.", text="path")
    dry_run: bool = setting(False, "Only check, list the runs and estimate the time.")
    ignore_code_changes: bool = setting(False, "Resume or reuse runs that differ only in code.")
    resume: bool = setting(False, "Reuse a script's stored trials without repeating one first.")
    tables: dict[str, Any] = setting({}, "Free space for a recipe's `${…}` look-ups.")


def overruling(keys: Collection[str]) -> list[str]:
    """The keys to clear, so that a value from an earlier source does not overrule one of `keys`."""
    return [key for key, weak in OVERRULING_KEYS.items() if weak in keys and key not in keys]


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
