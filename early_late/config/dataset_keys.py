"""The keys under dataset, each with its type, meaning and check."""

from dataclasses import dataclass
from functools import partial

from early_late.config.settings import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    UP_TO_ONE,
    Part,
    argument,
    between,
    one_of,
    setting,
)

# Where the data lies and how to read it. A run's identity has a hash of what was read instead.
reading = partial(argument, in_identity=False)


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
    workers: int | None = reading(None, "Decoding processes. Null: one a thread.", between(0, 1000))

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
