"""What makes a table's result untrustworthy, gathered into one message with its fix."""

import re
import shlex
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from early_late.base.errors import UserError
from early_late.config.overrides import make_override
from early_late.data.tables.columns import Column, cells_of, grouped_by, read_numbers
from early_late.data.tables.csv_file import CsvFile, Format
from early_late.data.targets import look_like_classes

MAX_CATEGORIES = 1000
FEWEST_ROWS = 4
REGRESSION = "task=regression"
MAX_EXPLAINED = 12  # problems in a message; its override lists every column


@dataclass
class Problems:
    found: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)  # that can do no harm
    choices: list[str] = field(default_factory=list)  # that only the user can make
    unusable: list[str] = field(default_factory=list)  # columns
    gap_words: list[str] = field(default_factory=list)  # that stand among numbers

    def add(self, problem: str, override: str = "", choice: str = "") -> None:
        self.found.append(problem)
        if override:
            self.overrides.append(override)
        if choice:
            self.choices.append(choice)

    def exclude(self, column: Column, reason: str) -> None:
        self.found.append(f"{column.name!r} {reason}")
        self.unusable.append(column.name)

    def refuse(self, excluded: list[str], config: Format) -> None:
        """`excluded` are the columns that the command leaves out already."""
        if not self.found:
            return
        explained = self.found[:MAX_EXPLAINED]
        if len(self.found) > MAX_EXPLAINED:
            explained.append(f"And {len(self.found) - MAX_EXPLAINED:,} more")
        overrides = list(dict.fromkeys(self.overrides))
        if self.unusable:
            overrides.append(_list_override("dataset.exclude", [*excluded, *self.unusable]))
        fixes = [shlex.join(overrides)] if overrides else []
        if self.gap_words:
            words = list(dict.fromkeys([*filter(None, config.gaps_in_text), *self.gap_words]))
            override = shlex.quote(_list_override("dataset.missing", words))
            fixes.append(f"{override} to leave out the rows with such cells, or correct them")
        fixes += dict.fromkeys(self.choices)
        advice = f"\nAdd {'; and '.join(fixes)}" if fixes else ""
        raise UserError(f"{'. '.join(explained)}.{advice}")


def _list_override(key: str, names: list[str]) -> str:
    if any(re.search(r"""[,'"]""", name) for name in names):
        return make_override(key, names)
    return f"{key}=[{','.join(names)}]"


def check_numbers(column: Column, config: Format, problems: Problems, is_target: bool) -> bool:
    """Whether the column can stay, with the cells that are no numbers as gaps."""
    if (np.abs(column.values) > np.finfo(np.float32).max).any():
        reason = "holds an infinite value (fix or empty that cell)"
    elif column.unreadable:
        row, words = min(column.unreadable), list(dict.fromkeys(column.unreadable.values()))
        reason = f"holds numbers, but also {words[0][:40]!r} in data row {row + 1}"
        if marks := _marks_that_read(words, config):
            problems.add(f"{column.name!r} {reason}", choice=marks)
            return False
        are_rare = len(column.unreadable) <= len(column.values) / 20
        if len(words) <= 3 and (are_rare or not re.search(r"\d", "".join(words))):
            problems.add(f"{column.name!r} {reason}")
            problems.gap_words += words
            return True
        if not is_target:
            reason += " (if these are codes, list the column in dataset.categorical)"
    else:
        return True
    if is_target:
        problems.add(f"{column.name!r} {reason}")
    else:
        problems.exclude(column, reason)
    return False


def _marks_that_read(words: list[str], config: Format) -> str:
    """The keys with which all of the words are numbers. Where two readings fit, both."""
    word, readings = words[0], {}
    for decimal in (config.decimal, "," if config.decimal == "." else "."):
        for thousands in (None, ",", ".", "space", "'"):
            if thousands == decimal:
                continue
            numbers = read_numbers(words, replace(config, decimal=decimal, thousands=thousands))
            if not np.isnan(numbers).any():
                keys = [] if decimal == config.decimal else [f"dataset.decimal={decimal}"]
                if thousands != config.thousands:
                    keys.append(f"dataset.thousands={thousands or 'none'}")
                readings[f"{numbers[0]:.15g}"] = shlex.join(keys)
                break
    return ", or ".join(f"{keys} if {word} is {number}" for number, keys in readings.items())


def check_points(files: list[CsvFile], columns: list[Column], problems: Problems) -> None:
    """Ask about 1.195 if no cell of the columns shows that a point marks decimals."""
    config = files[0].config
    if config.thousands or config.decimal != ".":
        return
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
        if examples and (has_hundreds or config.column_mark != ","):
            problems.add(
                f"In {name!r}, the point in {examples[0]} may mark decimals or thousands",
                choice=f"dataset.thousands=. if it is {examples[0].replace('.', '')}, or "
                "dataset.thousands=none if it is a fraction",
            )
            return


def check_header(target: Column, features: list[Column], config: Format) -> None:
    """A first row of data passes for a header if the user names the target by its cell."""
    names = [column.name for column in (*features, target) if column.categories is None]
    if not (config.header and names) or np.isnan(read_numbers(names, config)).any():
        return
    is_numbered = (
        all(name.isdigit() for name in names) and (np.diff(list(map(int, names))) > 0).all()
    )
    if not is_numbered and (target.categories is None or target.name in target.categories):
        raise UserError(
            f"The header looks like a row of data, with {target.name!r} as its target.\n"
            "Add dataset.header=false, and name the target by its position, counted from 0."
        )


def check_classes(target: Column, config: Format, asked_for: bool, problems: Problems) -> bool:
    """Whether the column holds classes. `asked_for` is whether the user says that it does."""
    assert target.categories is not None
    name, classes = repr(target.name), target.categories
    counts = np.bincount(target.values[~target.gaps].astype(int), minlength=len(classes))
    if not classes:
        problems.add(f"{name} has no values: fill it, or choose another dataset.target")
        return False
    if len(classes) + len(target.gap_words) < 2:
        problems.add(f"{name} has fewer than two classes: choose another dataset.target")
        return False
    numbers = read_numbers(classes, config)
    is_too_many = len(classes) > min(MAX_CATEGORIES, counts.sum() / 2)
    if np.isfinite(numbers).mean() > 0.5:
        is_fractional = (numbers % 1 > 0).any() and len(classes) > 10
        are_amounts = is_fractional or not look_like_classes(np.nan_to_num(numbers), counts)
        if is_too_many or (are_amounts and not asked_for):
            other = "" if is_too_many else " (if they are classes, say task=classification)"
            problem = f"{name} is continuous, with {len(classes):,} different numbers{other}"
            problems.add(problem, REGRESSION)
            return False
    elif is_too_many:
        problems.add(
            f"{name} has {len(classes):,} different values in {counts.sum():,} rows, too many for "
            "classes: choose another dataset.target, or for amounts, set task=regression"
        )
        return False
    if target.kept_apart:
        problems.add(
            f"{name} has classes that differ in case only: {', '.join(target.kept_apart)}",
            choice="dataset.match_case=true to keep them apart, or false to merge them",
        )
    for word, count in target.gap_words.most_common(1):
        may_be_a_class = np.isnan(numbers).all() and count >= max(2, counts.min() / 2)
        if may_be_a_class and config.missing is None:
            as_gaps = shlex.quote(_list_override("dataset.missing", list(target.gap_words)))
            problems.add(
                f"{word!r}, in {count:,} rows of {name}, may be a class or a gap",
                choice=f"'dataset.missing=[]' if it is a class, or {as_gaps} if it is a gap",
            )
    return True


def check_class_sizes(target: Column, complete: np.ndarray, problems: Problems) -> None:
    if target.categories is None:
        return
    counts = np.bincount(target.values[complete].astype(int))
    if single := [repr(target.categories[index]) for index in np.flatnonzero(counts == 1)]:
        are_numbers = all(word.isdigit() for word in target.categories)
        problems.add(
            f"In {target.name!r}, a class with one row cannot be split: correct or remove "
            + ", ".join(single[:MAX_EXPLAINED])
            + (", or for amounts, set task=regression" if are_numbers else "")
        )


def check_identifier(column: Column, rows: int, chosen: bool, problems: Problems) -> bool:
    """Whether it may be a feature. Only the first `rows` are the training file's."""
    values = column.values[:rows][~column.gaps[:rows]]
    if column.categories is not None:
        count = len(np.unique(values))
        if count > min(MAX_CATEGORIES, max(10, len(values) / 2)):
            problems.exclude(column, f"looks like an identifier, with {count:,} different values")
            return False
    elif not chosen and _counts_rows(values):
        problems.exclude(
            column, "counts the rows like an identifier (to use it, see dataset.features)"
        )
        return False
    return True


def _counts_rows(values: np.ndarray) -> bool:
    """Where rows were numbered class by class, the number gives the answer away."""
    if len(values) < 20 or (values % 1 != 0).any():
        return False
    distinct = pd.unique(values)
    if len(distinct) < 0.9 * len(values):
        return len(distinct) >= 20 and (np.diff(values) == 1).mean() > 0.9  # it starts again
    rising = (np.diff(distinct) > 0).mean()
    is_shuffled_count = len(distinct) == len(values) and np.ptp(values) < 2 * len(values)
    return rising > 0.95 or rising < 0.05 or is_shuffled_count


def check_gaps(
    target: Column, features: list[Column], usable: np.ndarray, chosen: bool, problems: Problems
) -> list[Column]:
    """The features whose gaps leave every class and, unless the user chose them, most rows."""
    fewest = FEWEST_ROWS if chosen else max(FEWEST_ROWS, usable.sum() / 2)
    classes = target.categories or []

    def class_sizes(rows: np.ndarray) -> np.ndarray:
        return np.bincount(
            target.values[rows].astype(int) if classes else [], minlength=len(classes)
        )

    must_stay = class_sizes(usable) >= 2  # a single row with gaps is a footer, such as a total
    left, refused = usable, set()
    with_gaps = [column for column in features if column.gaps[usable].any()]
    for column in sorted(with_gaps, key=lambda column: column.gaps.sum()):
        complete = left & ~column.gaps
        reason = f"has gaps in {(usable & column.gaps).sum():,} of {usable.sum():,} rows"
        lost = np.flatnonzero(must_stay & (class_sizes(complete) < 2))
        if complete.sum() < fewest:
            reason += f", which would leave {complete.sum():,} complete"
        elif len(lost):
            reason += f", which would remove the class {classes[lost[0]]!r}"
        else:
            left = complete
            continue
        if column.gap_words:
            reason += f" (if {min(column.gap_words)!r} is a category, see dataset.missing)"
        problems.exclude(column, reason)
        refused.add(column.name)
    return [column for column in features if column.name not in refused]
