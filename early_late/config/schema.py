"""Every config key, with its type and its check. The values that make up a recipe are in conf/.

The keys under dataset are in dataset_keys.py, and those under study and diagnose in study_keys.py.
"""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from early_late.base.errors import UserError
from early_late.config.dataset_keys import DatasetConfig
from early_late.config.settings import (
    BELOW_ONE,
    FRACTION,
    MISSING,
    NOT_NEGATIVE,
    POSITIVE,
    UP_TO_ONE,
    Part,
    Rule,
    between,
    check_rules,
    one_of,
    setting,
)
from early_late.config.study_keys import DiagnoseConfig, StudyConfig
from early_late.dropout.schedules import KINDS, SHAPES

MAX_DEPTH = 2000
MAX_RUNS = 10_000  # of one command
# Each duration in epochs, and the share of the run that stands in where it is null.
SHARE_KEYS = {"schedule.cutoff_epoch": "schedule.cutoff_share", "warmup_epochs": "warmup_share"}
# Each key that overrules another, unless it is null.
OVERRULING_KEYS = SHARE_KEYS | {"max_piece_size": "accumulation_steps"}
COUNT_OR_ALL = Rule(
    "a number of examples above 0, or all",
    lambda value: value == "all" or (type(value) is int and value > 0),
)
COMMAND_KEYS = ("output_dir", "dry_run", "ignore_code_changes")  # they belong to no single run
PARTS = ("dataset", "task", "optimizer", "schedule")


@dataclass
class TaskConfig(Part):
    name: str = ""  # empty: the one that suits the dataset
    metric: str | None = None  # what arms are compared on; null: the task's first
    class_weights: Any = setting(None, argument=True)  # balanced, or a number for each class

    def our_target(self) -> str:
        return f"early_late.tasks.{self.name}.{self.name.capitalize()}"


@dataclass
class OptimizerConfig(Part):
    """A null takes the optimizer's own default."""

    lr: float | None = setting(None, POSITIVE, argument=True)  # the peak, after the warm-up
    min_lr: float = setting(1e-6, NOT_NEGATIVE)  # where the decay ends
    decay: str = setting("cosine", one_of("cosine", "linear", "constant"))  # after the warm-up
    weight_decay: float | None = setting(None, NOT_NEGATIVE, argument=True)
    betas: list[float] | None = setting(None, BELOW_ONE, argument=True)
    eps: float | None = setting(None, POSITIVE, argument=True)
    momentum: float | None = setting(None, BELOW_ONE, argument=True)

    freeze: list[str] | None = setting(None, text="names")  # layer names or wildcards
    layer_decay: float | None = setting(
        None, UP_TO_ONE
    )  # a layer's lr, as a share of the next one's

    def our_target(self) -> str:
        return f"early_late.training.optimizer.{self.name}"

    def check(self) -> None:
        if self.name == "adamw" and self.betas is not None and len(self.betas) != 2:
            raise UserError("optimizer.betas takes two numbers, as in optimizer.betas=[0.9,0.999].")
        if self.name == "sgd":
            self.betas = None  # ignored, so that one grid over both optimizers can set them


@dataclass
class ScheduleConfig(Part):
    """Every schedule accepts these keys, so that a grid over schedules can set them."""

    cutoff_epoch: float | None = setting(None, NOT_NEGATIVE)  # null: cutoff_share of the run
    cutoff_share: float = setting(1 / 6, BELOW_ONE, in_identity=False)
    shape: str = setting("linear", one_of(*SHAPES), argument=True)

    def our_target(self) -> str:
        return f"early_late.dropout.schedules.{self.name}"


@dataclass
class DropoutConfig:
    rate: float = setting(
        MISSING, Rule("the probability of dropping: at least 0 and below 1", BELOW_ONE.holds)
    )
    kind: str = setting("dropout", one_of(*KINDS))
    include: list[str] = setting([], text="names")  # layer names or wildcards; empty: all
    exclude: list[str] = setting([], text="names")


@dataclass
class AugmentConfig:
    crop: bool = False
    flip: bool = False
    randaugment: int = setting(0, between(0, 10))  # the magnitude
    paper_randaugment: bool = False  # timm's, of magnitudes up to 10; torchvision's go up to 30
    erase: float = setting(0.0, between(0, 1))  # the probability of random erasing
    mixup: float = setting(0.0, NOT_NEGATIVE)  # alpha
    cutmix: float = setting(0.0, NOT_NEGATIVE)  # alpha


@dataclass
class ProbeConfig:
    enabled: bool | None = None  # null: on for train, and for a sweep's first seed
    # For these three, null is as many as the run can afford: see training/probe_size.py.
    points: int | None = setting(None, between(2, 10_000))  # step 0, and log-spaced steps
    batches: int | None = setting(None, between(2, 10_000))  # mini-batches at each point
    reference_size: Any = setting(None, COUNT_OR_ALL)  # examples for the whole-set gradient
    cosine: bool = False  # also compare the whole-set gradient with that of one step earlier


@dataclass
class Config:
    """One run."""

    model: dict[str, Any] = field(default_factory=dict)  # _target_, label, checkpoint and options
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    dropout: DropoutConfig = field(default_factory=DropoutConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    gde: ProbeConfig = field(default_factory=ProbeConfig)
    epochs: int | None = setting(None, POSITIVE)  # null: 12, or more for a small set
    batch_size: int | None = setting(None, POSITIVE)  # over all processes; null: by the set's size
    warmup_epochs: float | None = setting(None, NOT_NEGATIVE)  # null: warmup_share of the run
    warmup_share: float = setting(1 / 6, BELOW_ONE, in_identity=False)
    warmup_from_zero: bool = False  # the first step's learning rate is 0, as in the paper's code
    label_smoothing: float = setting(0.0, BELOW_ONE)
    accumulation_steps: int = setting(1, POSITIVE)  # pieces that a batch is cut into
    max_piece_size: int | None = setting(None, POSITIVE)  # in a process; sets accumulation_steps
    clip_grad_norm: float | None = setting(None, POSITIVE)
    ema_decay: float | None = setting(None, FRACTION)  # evaluate a moving average of the weights
    eval_every: float | None = setting(1.0, POSITIVE)  # in epochs; null: 1, or less in a short run
    seed: int = setting(0, NOT_NEGATIVE)
    device: str = setting("auto", in_identity=False)
    precision: str = setting("auto", one_of("auto", "fp32", "bf16"))
    compile: bool = False
    threads: int | None = setting(None, between(1, 4096), in_identity=False)
    checkpoint_minutes: float = setting(5.0, NOT_NEGATIVE, in_identity=False)

    @property
    def dropout_kind(self) -> str:
        """The kind that the model is built for. Without a schedule, dropout.kind has no say."""
        return "dropout" if self.schedule.name == "none" else self.dropout.kind

    def check(self) -> None:
        """What needs nothing but the config. runs.prepare checks what needs the data."""
        check_rules(self)
        self.dataset.check()
        self.optimizer.check()
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise UserError(f"device={self.device} is unknown. Use auto, cpu, cuda, cuda:N or mps.")
        if not self.model.get("_target_"):
            raise UserError("No model is chosen. Use model=mlp, or model._target_=my_file.MyNet.")
        # Models make lists of this length before their first layer, where models.limits steps in.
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
class CommandConfig(Config):
    """A run, and what the command does with it."""

    study: StudyConfig = field(default_factory=StudyConfig)
    diagnose: DiagnoseConfig = field(default_factory=DiagnoseConfig)
    output_dir: str | None = setting(None, text="path")  # null: a new folder under outputs/
    dry_run: bool = False
    ignore_code_changes: bool = False  # carry on or reuse runs that differ only in code
    tables: dict[str, Any] = field(default_factory=dict)  # for a recipe's ${interpolations}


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
