"""A CSV file, with a column of classes or numbers to predict."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from early_late.base.errors import UserError
from early_late.data.copies import copies_among
from early_late.data.holding_out import (
    ALIKE,
    CHOOSE_A_SPLIT,
    Splitting,
    check_group_key,
    source_from,
)
from early_late.data.splits import Source, Split, TensorSplit
from early_late.data.tables import checks
from early_late.data.tables.columns import Column, in_numeric_order, read_columns
from early_late.data.tables.csv_file import UNNAMED, CsvFile, Format, columns_and_hint, find_columns
from early_late.data.tables.encoding import encode

MAX_NAMED = 8  # columns in a note


def load(
    path: str | None,
    test_path: str | None,
    target: str | None,
    features: list[str] | None,
    exclude: list[str] | None,
    categorical: list[str] | None,
    group: str | None,
    match_case: bool | None,
    separator: str,
    decimal: str,
    skip_rows: int,
    encoding: str,
    header: bool,
    thousands: str | None,
    missing: list[str] | None,
    split: str | None,
    test_fraction: float,
    split_seed: int,
    evaluate_on: str,
    allow_copies: bool,
    task: str,
) -> Source:
    if not path:
        raise UserError("dataset=table needs dataset.path=FILE.csv.")
    check_group_key(split, group)
    how = Splitting(split, test_fraction, split_seed, evaluate_on, allow_copies)
    config = Format(separator, decimal, skip_rows, encoding, header, thousands, missing)
    files = [CsvFile(name, config) for name in (path, test_path) if name]
    names = files[0].parsed.columns
    if not target:
        raise UserError(f"dataset.target: name the column to predict. {columns_and_hint(names)}")
    [target] = find_columns(names, [target], "dataset.target")
    groups = find_columns(names, [group] if group else [], "dataset.group")
    exclude = find_columns(names, exclude or [], "dataset.exclude")
    categorical = find_columns(names, categorical or [], "dataset.categorical")
    used = _feature_names(names, features, target, {*exclude, *groups})
    if target in groups:
        raise UserError("dataset.group must name another column than dataset.target.")
    for file in files[1:]:
        file.spell_columns_as([*used, *groups, target])

    problems = checks.Problems()
    columns = read_columns(files, [*used, *groups], {*categorical, *groups}, match_case)
    goal, is_sound = _target(files, target, task, match_case, problems)
    candidates = [columns[name] for name in used]
    needed = [goal, *(columns[name] for name in groups)]
    checks.check_header(goal, candidates, config)
    checks.check_points(files, [*candidates, goal], problems)
    first_rows, chosen = len(files[0].parsed), features is not None
    usable = [
        column
        for column in candidates
        if checks.check_numbers(column, config, problems, is_target=False)
        and checks.check_identifier(column, first_rows, chosen, problems)
    ]
    classes = goal if is_sound else replace(goal, categories=None)
    usable = checks.check_gaps(classes, usable, _complete(needed), chosen, problems)
    complete = _complete([*usable, *needed])
    checks.check_class_sizes(classes, complete, problems)
    if len(problems.unusable) == len(used):
        problems.unusable.clear()
        problems.add("No other column is left to learn from")
    training_rows = complete[:first_rows].sum()
    if is_sound and training_rows < checks.FEWEST_ROWS:
        problems.add(f"Only {training_rows} rows of {files[0].path} are complete")
    elif is_sound and test_path and training_rows == complete.sum():
        problems.add(f"No row of {files[1].path} is complete, with its {target!r}")
    elif is_sound and usable:
        examples, encoded = _examples(usable, needed, complete)
        splits: dict[str, Split] = {"train": examples}
        if test_path:
            train, test = np.split(np.arange(len(examples)), [training_rows])
            splits = {"train": examples.subset(train), "test": examples.subset(test)}
        if problems.found and how.is_ambiguous_for(splits):  # so that one message has it all
            problems.add(ALIKE, choice=CHOOSE_A_SPLIT)
    problems.refuse(exclude, config)

    source = source_from(splits, how)
    source.notes[:0] = _notes(files, [*usable, *needed], complete)
    source.task = "classification" if examples.classes else "regression"
    source.encoding = encoded | {"format": asdict(config)}
    return source


def _feature_names(
    names: pd.Index, features: list[str] | None, target: str, left_out: set[str]
) -> list[str]:
    if features is None:  # a column without a header is mostly a saved row number
        features = [name for name in names if name != target and not name.startswith(UNNAMED)]
    used = [n for n in find_columns(names, features, "dataset.features") if n not in left_out]
    if target in used or not used:
        raise UserError(f"dataset.features needs one column or more, other than {target!r}.")
    return used


def _target(
    files: list[CsvFile], name: str, task: str, match_case: bool | None, problems: checks.Problems
) -> tuple[Column, bool]:
    """The column, and whether it is sound enough to check the rest of the table against."""
    config = files[0].config
    if task != "regression":
        target = in_numeric_order(read_columns(files, [name], {name}, match_case)[name], config)
        is_sound = checks.check_classes(target, config, task == "classification", problems)
        if checks.REGRESSION not in problems.overrides:
            return target, is_sound
    target = read_columns(files, [name], set(), match_case)[name]
    if not checks.check_numbers(target, config, problems, is_target=True):
        return target, False
    if target.categories is not None or len(np.unique(target.values[~target.gaps])) < 2:
        problems.add(f"task=regression needs a column of numbers that vary, not {name!r}")
        return target, False
    return target, True


def _complete(columns: list[Column]) -> np.ndarray:
    return ~np.any([column.gaps for column in columns], axis=0)


def _examples(
    features: list[Column], needed: list[Column], rows: np.ndarray
) -> tuple[TensorSplit, dict[str, Any]]:
    """`needed` is the target and any group. Also returns what encodes further rows alike."""
    numbers = {c.name: c.values[rows] for c in features if c.categories is None}
    present = {c.name: _present(c, rows) for c in features if c.categories is not None}
    codes = {name: positions for name, (positions, _) in present.items()}
    categories = {name: words for name, (_, words) in present.items()}
    target, *group = needed
    targets = target.values[rows]
    classes: list[str] = []
    if target.categories is not None:
        targets, classes = _present(target, rows)
    inputs = encode(list(numbers.values()), codes, categories)
    examples = TensorSplit(
        inputs=inputs,
        targets=targets,
        classes=classes,
        one_hot=torch.arange(inputs.shape[1]) >= len(numbers),
        shape=(inputs.shape[1],),
        copies=copies_among([np.column_stack([*numbers.values(), *codes.values()])]),
        groups=group[0].values[rows] if group else None,
    )
    return examples, {"kind": "table", "numbers": list(numbers), "categories": categories}


def _present(column: Column, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """The rows' positions among the categories that they hold, and those categories."""
    assert column.categories is not None
    held, positions = np.unique(column.values[rows].astype(np.int64), return_inverse=True)
    return positions, [column.categories[index] for index in held]


def _notes(files: list[CsvFile], columns: list[Column], complete: np.ndarray) -> list[str]:
    filled = np.concatenate([file.parsed.notna().any(axis=1) for file in files])
    left_out = filled & ~complete
    costs = []
    for column in sorted(columns, key=lambda column: -(column.gaps & left_out).sum()):
        if count := (column.gaps & left_out).sum():
            words = f" (as {', '.join(column.gap_words)})" if column.gap_words else ""
            costs.append(f"{count:,} in {column.name!r}{words}")
    notes = [f"{complete.sum():,} complete rows; {left_out.sum():,} incomplete rows left out."]
    table, names = files[0].parsed, {column.name for column in columns}
    unnamed = [n for n in table if n.startswith(UNNAMED) and n not in names and table[n].count()]
    for opening, entries in {
        "Gaps": costs,
        "Not used, having no header": list(map(repr, unnamed)),
        "Merged": [f"{a!r} with {b!r} in {c.name!r}" for c in columns for a, b in c.merged.items()],
        "Kept apart": [f"{', '.join(c.kept_apart)} in {c.name!r}" for c in columns if c.kept_apart],
    }.items():
        if entries:
            more = f"; and {len(entries) - MAX_NAMED:,} more" if len(entries) > MAX_NAMED else ""
            notes.append(f"{opening}: {'; '.join(entries[:MAX_NAMED])}{more}.")
    return notes
