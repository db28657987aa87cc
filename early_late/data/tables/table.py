"""A CSV file, with a column of classes or numbers to predict."""

import numpy as np
import torch

from early_late.base.errors import UserError, listed
from early_late.config.dataset_keys import DatasetConfig
from early_late.data.holding_out import check_group_key, copies_among, source_from
from early_late.data.splits import Source, TensorSplit
from early_late.data.tables import checks
from early_late.data.tables.columns import Column, in_numeric_order, read_columns
from early_late.data.tables.csv_file import UNNAMED, CsvFile, columns_and_hint, find_columns
from early_late.data.tables.encoding import encode, table_encoding


def load(config: DatasetConfig, task: str) -> Source:
    if not config.path:
        raise UserError("dataset=table needs dataset.path=FILE.csv.")
    check_group_key(config)
    files = [CsvFile(name, config) for name in (config.path, config.test_path) if name]
    target, features, groups = _columns(files, config, task)
    if config.header:
        checks.check_header(target, features, files[0].format)
    for column in (*features, target):
        checks.check_numbers(column)
    if config.decimal == "." and not config.thousands:
        checks.check_points(files, [*features, target])
    if task != "regression":
        checks.check_classes(target, files[0], asked_for=task == "classification")
    elif target.categories is not None or len(np.unique(target.values[~target.gaps])) < 2:
        raise UserError(f"task=regression needs numbers that vary, not {target.name!r}.")
    first_rows, chosen = len(files[0].parsed), config.features is not None
    for column in features:
        checks.check_identifier(column, first_rows, chosen)
    complete = _complete([*features, target, *groups])
    checks.check_gaps(target, features, _complete([target, *groups]), complete, chosen)
    checks.check_class_sizes(target, complete)

    train, test = np.split(np.arange(complete.sum()), [complete[:first_rows].sum()])
    if len(train) < checks.FEWEST_ROWS:
        raise UserError(f"Only {len(train)} rows of {files[0].path} are complete. Add more.")
    if config.test_path and not len(test):
        raise UserError(f"No row of {files[1].path} is complete, with its {target.name!r}.")
    examples, encoding = _examples(target, features, complete, config)
    examples.groups = groups[0].values[complete] if groups else None
    splits = {"train": examples}
    if config.test_path:
        splits = {"train": examples.subset(train), "test": examples.subset(test)}
    notes = _notes(files, [*features, target, *groups], complete)
    task = "classification" if examples.classes else "regression"
    return source_from(splits, config, notes=notes, task=task, encoding=encoding)


def _columns(
    files: list[CsvFile], config: DatasetConfig, task: str
) -> tuple[Column, list[Column], list[Column]]:
    """The target, the features, and the column of groups if there is one."""
    names = files[0].parsed.columns
    if not config.target:
        raise UserError(f"dataset.target: name the column to predict. {columns_and_hint(names)}")
    [target] = find_columns(names, [config.target], "dataset.target")
    groups = find_columns(names, [config.group] if config.group else [], "dataset.group")
    left_out = groups + find_columns(names, config.exclude or [], "dataset.exclude")
    categorical = find_columns(names, config.categorical or [], "dataset.categorical")
    features = config.features
    if features is None:  # a column without a header is mostly a saved row number
        features = [name for name in names if name != target and not name.startswith(UNNAMED)]
    features = [n for n in find_columns(names, features, "dataset.features") if n not in left_out]
    if target in features or not features:
        raise UserError(f"dataset.features needs one column or more, other than {target!r}.")
    if target in groups:
        raise UserError("dataset.group must name another column than dataset.target.")
    for file in files[1:]:
        file.spell_columns_as([*features, *groups, target])

    as_text = {*categorical, *groups, target}
    if task == "regression":
        as_text.remove(target)
    columns = read_columns(files, [*features, *groups, target], as_text)
    if task != "regression":
        columns[target] = in_numeric_order(columns[target], files[0].format)
    return columns[target], [columns[n] for n in features], [columns[n] for n in groups]


def _complete(columns: list[Column]) -> np.ndarray:
    return ~np.any([column.gaps for column in columns], axis=0)


def _examples(
    target: Column, features: list[Column], rows: np.ndarray, config: DatasetConfig
) -> tuple[TensorSplit, dict]:
    """These rows as a split, and what encodes further rows alike."""
    numbers = {c.name: c.values[rows] for c in features if c.categories is None}
    present = {c.name: _present(c, rows) for c in features if c.categories is not None}
    codes = {name: positions for name, (positions, _) in present.items()}
    categories = {name: words for name, (_, words) in present.items()}
    targets, classes = _present(target, rows) if target.categories else (target.values[rows], [])
    inputs = encode(list(numbers.values()), codes, categories)
    examples = TensorSplit(
        inputs=inputs,
        targets=targets,
        classes=classes,
        one_hot=torch.arange(inputs.shape[1]) >= len(numbers),
        shape=(inputs.shape[1],),
        copies=copies_among([np.column_stack([*numbers.values(), *codes.values()])]),
    )
    return examples, table_encoding(list(numbers), categories, config)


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
    topics = {
        "Gaps": costs,
        "Not used, having no header": list(map(repr, unnamed)),
        "Merged": [f"{a!r} with {b!r} in {c.name!r}" for c in columns for a, b in c.merged.items()],
        "Kept apart": [f"{'/'.join(c.kept_apart)} in {c.name!r}" for c in columns if c.kept_apart],
    }
    return notes + [f"{topic}: {listed(found, 8)}." for topic, found in topics.items() if found]
