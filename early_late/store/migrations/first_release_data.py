"""Tables and folders as version 0.1.0 read and split them, only to open the runs that it wrote.

It let copies leak, and merged some values. Nothing is checked here: the data passed that version's
checks, and the run's fingerprint shows whether it is still the same.
"""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype

from early_late.config.dataset_keys import DatasetConfig
from early_late.data.holding_out import source_from
from early_late.data.images import cache as image_cache
from early_late.data.images import folder
from early_late.data.images.layout import SPLIT_NAMES, is_image, is_visible, subfolders
from early_late.data.splits import Source, Split, TensorSplit
from early_late.data.tables.columns import LOOKS_NUMERIC
from early_late.data.tables.csv_file import UNNAMED, CsvFile, Format, find_columns
from early_late.data.tables.encoding import table_encoding


def load(config: DatasetConfig) -> Source:
    splits, encoding = _table(config) if config.name == "table" else _folders(config)
    splitting = replace(config, split="random", allow_copies=True)
    note = "The data is read and split as by version 0.1.0, which began this run."
    return source_from(splits, splitting, notes=[note], encoding=encoding)


def _table(config: DatasetConfig) -> tuple[dict[str, Split], dict]:
    form, table = Format(config), CsvFile(str(config.path), config).parsed.dropna(how="all")
    [target] = find_columns(table.columns, [str(config.target)], "dataset.target")
    features = config.features or [c for c in table if c != target and not c.startswith(UNNAMED)]
    features = find_columns(table.columns, features, "dataset.features")
    as_text = find_columns(table.columns, config.categorical or [], "dataset.categorical")

    def cleaned(column: pd.Series) -> pd.Series:
        if is_numeric_dtype(column) and column.name not in as_text:
            return column.astype(float)
        text = column.astype("string").str.strip()
        text = text.mask(text.isin(form.gaps_in_text)).str.normalize("NFC").str.casefold()
        numeric = [bool(LOOKS_NUMERIC.fullmatch(word)) for word in text.dropna().unique()]
        if column.name in as_text or np.mean(numeric) < 0.5:
            return text
        return pd.to_numeric(text.str.replace(form.decimal, ".")).astype(float)

    table = table[[*features, target]].apply(cleaned).dropna()
    numbers = [name for name in features if is_numeric_dtype(table[name])]
    categories = {name: sorted(table[name].unique()) for name in features if name not in numbers}
    inputs = pd.get_dummies(table[features]).to_numpy(np.float32)
    labels, classes = pd.factorize(table[target], sort=True)
    examples = TensorSplit(
        inputs=torch.from_numpy(inputs.copy()),
        targets=labels.astype(np.int64),
        classes=[str(name) for name in classes],
        one_hot=torch.arange(inputs.shape[1]) >= len(numbers),
        shape=(inputs.shape[1],),
    )
    return {"train": examples}, table_encoding(numbers, categories, config)


def _folders(config: DatasetConfig) -> tuple[dict[str, Split], dict]:
    config = replace(config, paper_augmentation=True)
    root = Path(str(config.root)).expanduser()
    found = {
        split: path
        for name, path in subfolders(root).items()
        for split, spellings in SPLIT_NAMES.items()
        if spellings.fullmatch(name)
    }
    if "train" not in found or not subfolders(found["train"]):
        found = {"train": root}
    files = {
        split: folder.files_of({n: _images_in(p) for n, p in subfolders(path).items()}, config)
        for split, path in found.items()
    }
    stream = folder.is_large(*files.values()) if config.stream is None else config.stream
    splits: dict[str, Split] = {
        split: part if stream else image_cache.decoded(part) for split, part in files.items()
    }
    return splits, files["train"].encoding()


def _images_in(class_folder: Path) -> list[str]:
    found = []
    for parent, children, names in os.walk(class_folder, followlinks=True):
        children[:] = filter(is_visible, children)
        found += [
            f"{parent}{os.sep}{name}" for name in names if is_visible(name) and is_image(name)
        ]
    return sorted(found)
