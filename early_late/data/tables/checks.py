"""Refuse a table that could be misread, or whose result could not be trusted."""

import re
import shlex

import numpy as np
import pandas as pd

from early_late.base.errors import UserError, listed
from early_late.data.datasets import LABELLED_TEXT
from early_late.data.tables.columns import Column, cells_of, grouped_by, read_numbers
from early_late.data.tables.csv_file import CsvFile, Format
from early_late.data.targets import look_like_classes

MAX_CATEGORIES = 1000
FEWEST_ROWS = 4


def check_header(target: Column, features: list[Column], form: Format) -> None:
    """Refuse a first row of data, which passes for a header if the target is named by its cell."""
    names = [column.name for column in (*features, target) if column.categories is None]
    if not names or np.isnan(read_numbers(names, form)).any():
        return
    is_numbered = all(map(str.isdigit, names)) and (np.diff(list(map(int, names))) > 0).all()
    if not is_numbered and (target.categories is None or target.name in target.categories):
        raise UserError(
            f"The header looks like a row of data, with {target.name!r} as its target.\n"
            "Add dataset.header=false, and name the target by its position, counted from 0."
        )


def check_numbers(column: Column) -> None:
    if (np.abs(column.values) > np.finfo(np.float32).max).any():
        raise UserError(f"{column.name!r} holds an infinite value. Correct or empty that cell.")
    if column.unreadable:
        cells = (
            "has cells that we cannot read as numbers, such as"
            if column.gaps.all()
            else "holds numbers, but also"
        )
        raise UserError(
            f"{column.name!r} {cells} {column.unreadable}.\nCorrect it, or set "
            "dataset.decimal or dataset.thousands. If it means a gap, list it in dataset.missing, "
            "with NA and any others. Or list the column in dataset.categorical or dataset.exclude."
        )


def check_points(files: list[CsvFile], columns: list[Column]) -> None:
    """Ask about 1.195 if no cell of the columns shows that a point marks decimals."""
    numeric = [column for column in columns if column.categories is None]
    if any(((np.abs(c.values) < 1) & (c.values != 0)).any() for c in numeric):
        return  # 0.5 settles it without reading the file again
    floats = {name for file in files for name in file.parsed.select_dtypes(float)}
    cells = cells_of(files, [column.name for column in numeric if column.name in floats])
    words = {name: {cell.strip() for cell in pd.unique(column)} for name, column in cells.items()}
    with_point = {name: sorted(word for word in words[name] if "." in word) for name in words}
    grouped = grouped_by(".", ",")
    if not all(grouped.fullmatch(word) for column in with_point.values() for word in column):
        return
    for name, examples in with_point.items():
        has_hundreds = any(re.fullmatch(r"-?\d{3}", word) for word in words[name])
        if examples and (has_hundreds or files[0].format.separator != ","):
            raise UserError(
                f"In {name!r}, the point in {examples[0]} may mark decimals or thousands.\nAdd "
                f"dataset.thousands=. if it is {examples[0].replace('.', '')}, or "
                "dataset.thousands=none if it is a fraction."
            )


def check_classes(target: Column, file: CsvFile, asked_for: bool) -> None:
    """Refuse a target that may not hold classes. `asked_for` means task=classification."""
    name, classes = repr(target.name), target.categories
    if not classes or len(classes) + len(target.gap_words) < 2:
        raise UserError(f"{name} has fewer than two classes. Choose another dataset.target.")
    counts, numbers = target.counts(~target.gaps), read_numbers(classes, file.format)
    is_too_many = len(classes) > min(MAX_CATEGORIES, counts.sum() / 2)
    if np.isfinite(numbers).mean() > 0.5:
        is_fractional = (numbers % 1 > 0).any() and len(classes) > 10
        are_amounts = is_fractional or not look_like_classes(np.nan_to_num(numbers), counts)
        if is_too_many or (are_amounts and not asked_for):
            other = "" if is_too_many else ", or task=classification if they are classes"
            raise UserError(
                f"{name} is continuous, with {len(classes):,} different numbers. "
                f"Add task=regression{other}."
            )
    if is_too_many:
        raise UserError(
            f"{name} has {len(classes):,} different values in {counts.sum():,} rows, too many for "
            "classes. Choose another dataset.target, or for amounts, add task=regression."
        )
    if target.kept_apart:
        raise UserError(
            f"{name} has classes that differ in case only: {', '.join(target.kept_apart)}.\n"
            "Add dataset.match_case=true to keep them apart, or false to merge them."
        )
    if target.gap_words and file.config.missing is None and np.isnan(numbers).all():
        [(word, count)] = target.gap_words.most_common(1)
        if count >= max(2, counts.min() / 2):
            as_gaps = shlex.quote(f"dataset.missing=[{','.join(target.gap_words)}]")
            raise UserError(
                f"{word!r}, in {count:,} rows of {name}, may be a class or a gap.\n"
                f"Add 'dataset.missing=[]' if it is a class, or {as_gaps} if it is a gap."
            )


def check_identifier(column: Column, rows: int, chosen: bool) -> None:
    """Refuse a feature that tells the first `rows` apart, since it may give the answer away."""
    values = column.values[:rows][~column.gaps[:rows]]
    if column.categories is not None:
        count = len(np.unique(values))
        if count > min(MAX_CATEGORIES, max(10, len(values) / 2)):
            raise UserError(
                f"{column.name!r} looks like an identifier, with {count:,} different values. "
                f"List it in dataset.exclude.\n{LABELLED_TEXT}"
            )
    elif not chosen and _counts_rows(values):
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


def check_gaps(
    target: Column, features: list[Column], labelled: np.ndarray, complete: np.ndarray, chosen: bool
) -> None:
    """Refuse gaps that cost a class or, unless the user chose the features, half of the rows."""
    lost, cost = labelled & ~complete, ""
    if complete.sum() < FEWEST_ROWS or (lost.sum() > complete.sum() and not chosen):
        cost = f"leave {complete.sum():,} complete rows"
    elif target.categories:
        # A class of one row with gaps is a footer, such as a total.
        removed = np.flatnonzero((target.counts(labelled) >= 2) & (target.counts(complete) < 2))
        if len(removed):
            lost &= target.values == removed[0]
            cost = f"remove the class {target.categories[removed[0]]!r}"
    if cost and lost.any():
        worst = max(features, key=lambda column: column.gaps[lost].sum())
        raise UserError(
            f"{worst.name!r} has gaps in {worst.gaps[labelled].sum():,} of {labelled.sum():,} "
            f"rows, and the table's gaps would {cost}.\nList it in dataset.exclude, or set "
            "dataset.missing if a word such as NA is a category."
        )


def check_class_sizes(target: Column, complete: np.ndarray) -> None:
    if target.categories and (single := np.flatnonzero(target.counts(complete) == 1).tolist()):
        names = listed([repr(target.categories[index]) for index in single], 12)
        raise UserError(
            f"In {target.name!r}, a class with one row cannot be split. Correct or remove {names}, "
            "or for amounts, add task=regression."
        )
