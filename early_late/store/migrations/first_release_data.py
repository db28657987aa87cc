"""Tables and folders as version 0.1.0 read and split them, only to open the runs that it wrote.

It let copies leak, and merged some values. Nothing is checked here: the data passed that version's
checks, and the run's fingerprint shows whether it is still the same.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from early_late.config.schema import DatasetConfig
from early_late.data.holding_out import source_from
from early_late.data.images import folder
from early_late.data.images.layout import SPLIT_NAMES, is_image, is_visible, subfolders
from early_late.data.splits import Source, Split
from early_late.data.tables.columns import LOOKS_NUMERIC
from early_late.data.tables.csv_file import CsvFile, Format
from early_late.data.tables.table import column_names, encoding_of, examples_of


def load(config: DatasetConfig, task: str) -> Source:
    splits, encoding = _table(config) if config.name == "table" else _folders(config)
    splitting = replace(config, split="random", allow_copies=True)
    note = "The data is read and split as by version 0.1.0, which began this run."
    return source_from(splits, splitting, notes=[note], encoding=encoding)


def _table(config: DatasetConfig) -> tuple[Mapping[str, Split], dict]:
    form, table = Format(config), CsvFile(str(config.path), config).parsed.dropna(how="all")
    target, features, _, as_text = column_names(table.columns, config)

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
    text = [name for name in table if name == target or not is_numeric_dtype(table[name])]
    table = table.astype(dict.fromkeys(text, "category"))
    examples = examples_of(table[features], table[target])
    examples.inputs = examples.inputs.float()
    return {"train": examples}, encoding_of(table[features], config)


def _folders(config: DatasetConfig) -> tuple[Mapping[str, Split], dict]:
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
    images = sum(map(len, files.values()))
    stream = folder.is_streamed(replace(config, paper_augmentation=False), images)
    splits = {split: part if stream else folder.decoded(part) for split, part in files.items()}
    return splits, files["train"].encoding


def _images_in(class_folder: Path) -> list[str]:
    found = []
    for parent, children, names in os.walk(class_folder, followlinks=True):
        children[:] = filter(is_visible, children)
        found += [
            f"{parent}{os.sep}{name}" for name in names if is_visible(name) and is_image(name)
        ]
    return sorted(found)
