"""The keys under dataset, each with its type and its check."""

from dataclasses import dataclass

from early_late.base.errors import UserError
from early_late.config.settings import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    UP_TO_ONE,
    Part,
    between,
    one_of,
    setting,
)


@dataclass
class DatasetConfig(Part):
    evaluate_on: str = setting("test", one_of("test", "validation"))
    train_size: int | None = setting(None, POSITIVE)  # train on the first so many examples
    train_eval_size: int | None = setting(None, POSITIVE)  # measure the train metrics on a subset
    split_seed: int = setting(0, NOT_NEGATIVE)  # of the splits we make, for every arm and seed
    cache: str = setting("~/.cache/early-late", in_identity=False, text="path")
    # By channel, for pixels from 0 to 1. Null takes them from the training split.
    mean: list[float] | None = setting(None, NOT_NEGATIVE)
    std: list[float] | None = setting(None, POSITIVE)
    test_fraction: float = setting(0.2, FRACTION, argument=True)  # where there is no test split
    split: str | None = setting(None, argument=True)  # null: random, unless that may leak
    group: str | None = setting(None, argument=True, text="name")  # a column or an array
    allow_copies: bool | None = setting(False, argument=True, in_identity=False)

    # Image folders
    root: str | None = setting(None, argument=True, in_identity=False, text="path")
    image_size: int | None = setting(32, between(1, 4096), argument=True)
    channels: int | None = setting(3, one_of(1, 3), argument=True)
    crop_fraction: float | None = setting(1.0, UP_TO_ONE, argument=True)
    stream: bool | None = setting(None, argument=True, in_identity=False)  # null: if it is large
    paper_augmentation: bool | None = setting(False, argument=True, in_identity=False)
    workers: int | None = setting(None, between(0, 1000), argument=True, in_identity=False)

    # Tables. Arrays and text have a path too.
    path: str | None = setting(None, argument=True, in_identity=False, text="path")
    test_path: str | None = setting(None, argument=True, in_identity=False, text="path")
    target: str | None = setting(None, argument=True, text="name")
    features: list[str] | None = setting(None, argument=True, text="names")  # null: all others
    exclude: list[str] | None = setting(None, argument=True, text="names")
    categorical: list[str] | None = setting(None, argument=True, text="names")
    match_case: bool | None = setting(None, argument=True, in_identity=False)
    missing: list[str] | None = setting(None, argument=True, in_identity=False, text="names")
    header: bool | None = setting(True, argument=True, in_identity=False)
    separator: str | None = setting(",", argument=True, in_identity=False, text="name")
    decimal: str | None = setting(".", argument=True, in_identity=False, text="name")
    thousands: str | None = setting(None, argument=True, in_identity=False, text="name")
    skip_rows: int | None = setting(0, NOT_NEGATIVE, argument=True, in_identity=False)
    encoding: str | None = setting("utf-8", argument=True, in_identity=False)

    # Text
    context: int | None = setting(32, between(1, 1_000_000), argument=True)  # bytes in a window

    def our_target(self) -> str:
        return f"early_late.data.datasets.{self.name}"

    def check(self) -> None:
        if (self.mean is None) != (self.std is None):
            raise UserError("Give both dataset.mean and dataset.std, or neither.")
