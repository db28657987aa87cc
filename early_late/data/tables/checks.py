"""Refuse a table that could be misread, or whose result could not be trusted."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from early_late.base.errors import UserError
from early_late.data.datasets import LABELLED_TEXT
from early_late.data.tables.columns import cells_of, grouped_by, read_numbers
from early_late.data.tables.csv_file import CsvFile, Format
from early_late.data.targets import look_like_classes

MAX_CATEGORIES = 1000


def check_header(table: pd.DataFrame, target: str, form: Format) -> None:
    """Refuse a first row of data, which passes for a header if the target is named by its cell."""
    names = list(table.select_dtypes(float))
    if not names or np.isnan(read_numbers(names, form)).any():
        return
    is_numbered = all(map(str.isdigit, names)) and (np.diff(list(map(int, names))) > 0).all()
    if not is_numbered and (target in names or target in table[target].cat.categories):
        raise UserError(
            f"The header looks like a row of data, with {target!r} as its target.\n"
            "Add dataset.header=false, and name the target by its position, counted from 0."
        )


def check_numbers(table: pd.DataFrame, files: list[CsvFile]) -> None:
    """Refuse infinity, and ask about 1.195 if no cell shows that a point marks decimals."""
    config, sizes = files[0].config, table.select_dtypes(float).abs()
    if infinite := list(sizes.columns[sizes.max() > np.finfo(np.float32).max]):
        raise UserError(f"{infinite[0]!r} holds an infinite value. Correct or empty that cell.")
    if config.decimal != "." or config.thousands or ((sizes > 0) & (sizes < 1)).any(axis=None):
        return  # 0.5 settles it without reading the file again
    floats = [name for file in files for name in file.parsed.select_dtypes(float) if name in sizes]
    words = {n: set(map(str.strip, cells.unique())) for n, cells in cells_of(files, floats).items()}
    with_point = {word: name for name in words for word in words[name] if "." in word}
    if not all(map(grouped_by(".", ",").fullmatch, with_point)):
        return
    for name, column in words.items():
        examples = sorted(column & with_point.keys())
        has_hundreds = any(re.fullmatch(r"-?\d{3}", word) for word in column)
        if examples and (has_hundreds or files[0].format.separator != ","):
            raise UserError(
                f"In {name!r}, the point in {examples[0]} may mark decimals or thousands.\nAdd "
                f"dataset.thousands=. if it is {examples[0].replace('.', '')}, or "
                "dataset.thousands=none if it is a fraction."
            )


def check_classes(target: pd.Series, cells: pd.Series, file: CsvFile, task: str) -> None:
    """Refuse a target that may not hold classes, or whose classes may be misread."""
    name, counts = repr(target.name), target.value_counts(sort=False)
    numbers = read_numbers(list(counts.index), file.format)
    gap_words = Counter(filter(None, map(str.strip, cells[target.isna()])))
    if gap_words and file.config.missing is None and np.isnan(numbers).all():
        [(word, count)] = gap_words.most_common(1)
        if count >= max(2, counts.min() / 2):
            raise UserError(
                f"{word!r}, in {count:,} rows of {name}, may be a class or a gap.\nAdd "
                f"'dataset.missing=[]' for a class, or 'dataset.missing=[{','.join(gap_words)}]'."
            )
    if not 2 <= len(counts) <= min(MAX_CATEGORIES, counts.sum() / 2):
        raise UserError(
            f"With {len(counts):,} different values in {counts.sum():,} rows, {name} holds no "
            "classes. Choose another dataset.target or, if it is continuous, add task=regression."
        )
    if not task and np.isfinite(numbers).mean() > 0.5:
        is_fractional = (numbers % 1 > 0).any() and len(counts) > 10
        if is_fractional or not look_like_classes(np.nan_to_num(numbers), counts.to_numpy()):
            raise UserError(f"{name} looks continuous. Add task=regression or task=classification.")
    if file.config.match_case is None and counts.index.map(str.casefold).has_duplicates:
        raise UserError(
            f"{name} has classes that differ in letter case only.\n"
            "Add dataset.match_case=true to keep them apart, or false to merge them."
        )


def check_identifier(column: pd.Series, chosen: bool) -> None:
    """Refuse a feature that tells the rows apart, since it may give the answer away."""
    if column.dtype == "category":
        if column.nunique() > min(MAX_CATEGORIES, max(10, column.count() / 2)):
            raise UserError(
                f"{column.name!r} looks like an identifier, with {column.nunique():,} different "
                f"values. List it in dataset.exclude.\n{LABELLED_TEXT}"
            )
    elif not chosen and _counts_rows(column.dropna().to_numpy()):
        raise UserError(
            f"{column.name!r} counts the rows like an identifier. List it in dataset.exclude or, "
            "to use it, in dataset.features."
        )


def _counts_rows(values: np.ndarray) -> bool:
    if len(values) < 20 or (values % 1 != 0).any():
        return False
    distinct = pd.unique(values)
    if len(distinct) < 0.9 * len(values):
        peaks = values[:-1][np.diff(values) < 0]  # where it starts again
        is_periodic = len(peaks) > 1 and peaks.min() >= 0.9 * peaks.max()  # as the hour of day is
        return len(distinct) >= 20 and (np.diff(values) == 1).mean() > 0.9 and not is_periodic
    rising = (np.diff(distinct) > 0).mean()
    is_shuffled_count = len(distinct) == len(values) and np.ptp(values) < 2 * len(values)
    return rising > 0.95 or rising < 0.05 or is_shuffled_count


def check_gaps(labelled: pd.DataFrame, target: str, chosen: bool) -> None:
    """Refuse gaps that cost a class or, unless the user chose the features, half of the rows."""
    cost, is_complete = "", labelled.notna().all(axis=1)
    if is_complete.mean() < 0.5 and not chosen:
        cost = "cost more than half of the rows"
    elif labelled[target].dtype == "category":
        classes = is_complete.groupby(labelled[target], observed=True)
        for name, rows, complete in classes.agg(["size", "sum"]).itertuples():
            if rows == complete == 1:  # a single row with gaps is a footer, such as a total
                raise UserError(f"The class {name!r} has only one row. Correct or remove it.")
            if complete < 2 <= rows:
                cost, labelled = f"remove the class {name!r}", labelled[labelled[target] == name]
                break
    if cost:
        gaps = labelled.isna().sum()
        raise UserError(
            f"{gaps.idxmax()!r} has gaps in {gaps.max():,} of {len(labelled):,} rows, and the "
            f"table's gaps would {cost}.\nList it in dataset.exclude, or set dataset.missing if a "
            "word such as NA is a category."
        )
