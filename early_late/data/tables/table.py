"""A CSV file with a column to predict, and the further rows of a prediction."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from early_late.base.errors import UserError
from early_late.config.schema import DatasetConfig
from early_late.data.datasets import FORMAT_KEYS
from early_late.data.holding_out import copies_among, source_from
from early_late.data.splits import Source, TensorSplit
from early_late.data.tables import checks, columns
from early_late.data.tables.csv_file import UNNAMED, CsvFile, Format, find_columns, spelled_as

FEWEST_ROWS = 4
MAX_ENCODED_VALUES = 1 << 29


def load(config: DatasetConfig, task: str) -> Source:
    files = [CsvFile(config.path, config)]
    target, features, groups, categorical = column_names(files[0].parsed.columns, config)
    names, chosen = [*features, *groups, target], config.features is not None
    first_rows = len(files[0].parsed)
    if config.test_path:
        files.append(CsvFile(config.test_path, config, "dataset.test_path"))
        files[1].parsed = spelled_as(files[1].parsed, names, config.test_path)
    as_text = {*categorical, *groups, target} - ({target} if task == "regression" else set())
    table, cells = columns.read_columns(files, names, as_text)

    if config.header:
        checks.check_header(table, target, files[0].format)
    checks.check_numbers(table, files)
    if task != "regression":
        table[target] = columns.in_numeric_order(table[target], files[0].format)
        checks.check_classes(table[target], cells[target], files[0], task)
    elif table[target].dtype == "category" or table[target].nunique() < 2:
        raise UserError(f"task=regression needs numbers that vary, not {target!r}.")
    for name in features:
        checks.check_identifier(table[name].iloc[:first_rows], chosen)
    checks.check_gaps(table.dropna(subset=[target, *groups]), target, chosen)

    complete = table.dropna().copy()
    train, test = np.split(np.arange(len(complete)), [(complete.index < first_rows).sum()])
    if len(train) < FEWEST_ROWS or (config.test_path and not len(test)):
        short = config.path if len(train) < FEWEST_ROWS else config.test_path
        raise UserError(f"Too few rows of {short} are complete. Add more, or fill their gaps.")
    for name in complete.select_dtypes("category"):
        complete[name] = complete[name].cat.remove_unused_categories()
    examples = examples_of(complete[features], complete[target])
    examples.groups = complete[groups[0]].cat.codes.to_numpy() if groups else None
    splits = {"train": examples}
    if config.test_path:
        splits = {"train": examples.subset(train), "test": examples.subset(test)}
    task = "classification" if examples.classes else "regression"
    encoding = encoding_of(complete[features], config)
    return source_from(splits, config, notes=[_describe_gaps(table)], task=task, encoding=encoding)


def column_names(header: pd.Index, config: DatasetConfig) -> tuple[str, list, list, list]:
    """The target, the features, the column of groups if there is one, and the categorical ones."""
    [target] = find_columns(header, [config.target or ""], "dataset.target")
    groups = find_columns(header, [config.group] if config.group else [], "dataset.group")
    left_out = groups + find_columns(header, config.exclude or [], "dataset.exclude")
    categorical = find_columns(header, config.categorical or [], "dataset.categorical")
    features = config.features
    if features is None:  # a column without a header is mostly a saved row number
        features = [name for name in header if name != target and not name.startswith(UNNAMED)]
    features = [n for n in find_columns(header, features, "dataset.features") if n not in left_out]
    if target in features + groups or not features:
        raise UserError(f"dataset.features and dataset.group need columns other than {target!r}.")
    return target, features, groups, categorical


def examples_of(features: pd.DataFrame, target: pd.Series) -> TensorSplit:
    inputs, numbers = _encoded(features), features.select_dtypes(float)
    codes = [column.cat.codes for _, column in features.select_dtypes("category").items()]
    has_classes = target.dtype == "category"
    return TensorSplit(
        inputs=inputs,
        targets=np.array(target.cat.codes, np.int64) if has_classes else np.array(target),
        classes=list(map(str, target.cat.categories)) if has_classes else [],
        one_hot=torch.arange(inputs.shape[1]) >= numbers.shape[1],
        copies=copies_among([np.column_stack([numbers, *codes])]),
    )


def encoding_of(features: pd.DataFrame, config: DatasetConfig) -> dict[str, Any]:
    """What a checkpoint keeps for `encode_further_rows`."""
    text = features.select_dtypes("category")
    return {
        "kind": "table",
        "numbers": list(features.select_dtypes(float)),
        "categories": {name: list(text[name].cat.categories) for name in text},
        "format": {key: getattr(config, key) for key in FORMAT_KEYS},
    }


def encode_further_rows(rows: pd.DataFrame | str | Path, encoding: dict[str, Any]) -> Tensor:
    """A DataFrame or a CSV file, as the training table was encoded."""
    config, categories = DatasetConfig(**encoding["format"]), encoding["categories"]
    names = [*encoding["numbers"], *categories]
    if isinstance(rows, str | Path):
        file = CsvFile(str(rows), config, "The inputs")
        file.parsed = spelled_as(file.parsed, names, "The inputs")
        table = file.parsed.dropna(how="all").copy()
        for name, cells in file.cells(list(categories)).items():
            table[name] = cells
    elif isinstance(rows, pd.DataFrame):
        table = spelled_as(rows.rename(columns=str), names, "The inputs").dropna(how="all")
    else:
        raise UserError("A run on a table finds its columns by name. Pass a DataFrame or a path.")
    if table.empty:
        raise UserError("The inputs have no rows. Pass one or more.")
    read: dict[str, Any] = {}
    for name in names:
        if name in categories:
            read[name] = columns.as_known_categories(table[name], categories[name])
        elif pd.api.types.is_numeric_dtype(table[name]):
            read[name] = table[name].to_numpy(float, na_value=np.nan)
        else:
            read[name] = columns.as_numbers(table[name], Format(config))
        if unfit := np.flatnonzero(pd.Series(read[name]).isin([np.nan, np.inf, -np.inf])).tolist():
            cell = f"{name!r} is '{table[name].iloc[unfit[0]]}' in data row {unfit[0] + 1}"
            raise UserError(f"{cell}, which the run cannot take. Correct or remove that row.")
    return _encoded(pd.DataFrame(read))


def _encoded(features: pd.DataFrame) -> Tensor:
    """The numbers first, then the one-hot columns. In float32, unless that would lose digits."""
    numbers, text = features.select_dtypes(float).to_numpy(), features.select_dtypes("category")
    width = numbers.shape[1] + sum(len(text[name].cat.categories) for name in text)
    if width * len(features) > MAX_ENCODED_VALUES:
        raise UserError("One-hot, this table is over the limit of 2 GiB. Use fewer columns.")
    spread, error = np.ptp(numbers, axis=0), np.abs(numbers - numbers.astype(np.float32)).max(0)
    dtype = np.float32 if ((spread == 0) | (error <= 1e-5 * spread)).all() else np.float64
    return torch.from_numpy(np.array(pd.get_dummies(features), dtype, order="C"))


def _describe_gaps(table: pd.DataFrame) -> str:
    gaps = table.dropna(how="all").isna()
    left_out, worst = gaps.any(axis=1).sum(), gaps.sum().nlargest(8)
    costs = "".join(f" Gaps in {name!r}: {count:,}." for name, count in worst.items() if count)
    return f"{len(gaps) - left_out:,} complete rows; {left_out:,} incomplete rows left out.{costs}"
