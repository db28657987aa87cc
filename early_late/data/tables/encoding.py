"""A table's columns as a tensor: in training, and for the further rows of a prediction."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from early_late.base.errors import UserError
from early_late.config.dataset_keys import DatasetConfig
from early_late.data.datasets import FORMAT_KEYS
from early_late.data.tables.columns import as_numbers, plain_spelling
from early_late.data.tables.csv_file import NUMERIC_KINDS, CsvFile, Format, find_columns

MAX_ENCODED_VALUES = 1 << 29


def table_encoding(
    numbers: list[str], categories: dict[str, list[str]], config: DatasetConfig
) -> dict[str, Any]:
    """What a checkpoint keeps for `encode_further_rows`."""
    form = {key: getattr(config, key) for key in FORMAT_KEYS}
    return {"kind": "table", "numbers": numbers, "categories": categories, "format": form}


def encode(
    numbers: list[np.ndarray], codes: dict[str, np.ndarray], categories: dict[str, list[str]]
) -> Tensor:
    """The numbers first, then the one-hot columns. In float32, unless that would lose digits."""
    width = len(numbers) + sum(map(len, categories.values()))
    if width * len([*numbers, *codes.values()][0]) > MAX_ENCODED_VALUES:
        raise UserError("One-hot, this table is over the limit of 2 GiB. Use fewer columns.")
    dtype = np.float32 if all(map(_fits_float32, numbers)) else np.float64
    one_hot = [codes[name][:, None] == np.arange(len(words)) for name, words in categories.items()]
    parts = [values[:, None] for values in numbers] + one_hot
    return torch.from_numpy(np.concatenate(parts, axis=1, dtype=dtype))


def _fits_float32(values: np.ndarray) -> bool:
    spread = np.ptp(values)
    return bool(spread == 0 or np.abs(values - values.astype(np.float32)).max() <= 1e-5 * spread)


def encode_further_rows(rows: pd.DataFrame | str | Path, encoding: dict[str, Any]) -> Tensor:
    """A DataFrame or a CSV file, as the training table was encoded."""
    if not isinstance(rows, pd.DataFrame | str | Path):
        raise UserError("A run on a table finds its columns by name. Pass a DataFrame or a path.")
    config = DatasetConfig(**encoding["format"])
    file = None if isinstance(rows, pd.DataFrame) else CsvFile(str(rows), config)
    table = file.parsed if file else pd.DataFrame(rows).rename(columns=str)
    filled = table.notna().any(axis=1).to_numpy()
    if not filled.any():
        raise UserError("The inputs have no rows. Pass one or more.")
    names = [*encoding["numbers"], *encoding["categories"]]
    own_names = find_columns(table.columns, names, "The inputs")
    written = file.cells(own_names) if file else {}
    columns = {}
    for name, own in zip(names, own_names, strict=True):
        cells = (written[own] if file else np.array(list(map(str, table[own])), object))[filled]
        if name in encoding["categories"]:
            values = _positions(cells, encoding["categories"][name])
        elif table[own].dtype.kind in NUMERIC_KINDS:
            values = table[own].to_numpy(float, na_value=np.nan)[filled]
        else:
            values = as_numbers(name, cells, Format(config)).values
        if not np.isfinite(values).all():
            row = int(np.isfinite(values).argmin())
            raise UserError(
                f"{name!r} is '{cells[row]}' in data row {row + 1}, which the run cannot take. "
                "Fill, correct or remove that row."
            )
        columns[name] = values
    return encode([columns[name] for name in encoding["numbers"]], columns, encoding["categories"])


def _positions(cells: np.ndarray, categories: list[str]) -> np.ndarray:
    """By the exact spelling or, where that leaves no doubt, whatever the case."""
    exact = {plain_spelling(word): position for position, word in enumerate(categories)}
    any_case = {word.casefold(): position for word, position in exact.items()}
    if len(any_case) < len(exact):
        any_case = {}
    words = map(plain_spelling, cells)
    return np.array(
        [exact.get(word, any_case.get(word.casefold(), np.nan)) for word in words], float
    )
