"""The cells of one column, as numbers or as categories."""

import re
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd

from early_late.base.errors import UserError
from early_late.data.tables.csv_file import CsvFile, Format

# A number with any separators, sign, currency, percent sign or short unit.
LOOKS_NUMERIC = re.compile(
    r"[-+−(]?[$€£]?\s?[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?"
    r"\s?([%$€£)-]|(?!st|nd|rd|th)[^\W\d]{1,3})?"
)
NUMERIC = ["number", "bool"]  # of pandas' dtypes
RARE_SPELLING = 0.05  # as a share of the usual one


def read_columns(
    files: list[CsvFile], names: list[str], categorical: set[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """These columns of all files as floats or categories, and the cells of those that hold text."""
    as_text = categorical.union(*(f.parsed.select_dtypes(exclude=NUMERIC) for f in files))
    cells = cells_of(files, [name for name in names if name in as_text])
    form, columns = files[0].format, {}
    for name in names:
        if name not in as_text:
            columns[name] = np.concatenate([file.parsed[name] for file in files], dtype=float)
        elif name not in categorical and _looks_numeric(cells[name], form):
            columns[name] = as_numbers(cells[name], form)
        else:
            columns[name] = _as_categories(cells[name], form, files[0].config.match_case)
    return pd.DataFrame(columns), cells


def cells_of(files: list[CsvFile], names: list[str]) -> pd.DataFrame:
    return pd.concat([file.cells(names) for file in files], ignore_index=True)


def _looks_numeric(cells: pd.Series, form: Format) -> bool:
    # By distinct values: a placeholder such as "-" may well fill most rows.
    words = {cell.strip() for cell in cells.unique()} - set(form.gaps_in_numbers)
    return 2 * sum(bool(LOOKS_NUMERIC.fullmatch(word)) for word in words) >= max(1, len(words))


def grouped_by(mark: str, decimal: str = ".") -> re.Pattern:
    """A number with this mark between its thousands, and nowhere else."""
    between = r"\s" if mark == " " else re.escape(mark)
    return re.compile(rf"[-+]?[1-9]\d{{0,2}}({between}\d{{3}})+({re.escape(decimal)}\d*)?")


def as_numbers(cells: pd.Series, form: Format) -> np.ndarray:
    """NaN for a gap. Any other cell that is no number is refused."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    words = [str(cell).strip() for cell in distinct]
    numbers, is_gap = read_numbers(words, form), pd.Index(words).isin(form.gaps_in_numbers)
    if rows := np.flatnonzero((np.isnan(numbers) & ~is_gap)[codes]).tolist():
        raise UserError(
            f"{cells.name!r} looks like numbers, but has {words[codes[rows[0]]][:40]!r} in data "
            f"row {rows[0] + 1}.\nCorrect it, or set dataset.decimal or dataset.thousands. If it "
            "means a gap, list it in dataset.missing, with NA and any others. Or list the column "
            "in dataset.categorical or dataset.exclude."
        )
    return np.where(is_gap, np.nan, numbers)[codes]


def read_numbers(words: list[str], form: Format) -> np.ndarray:
    """NaN for a word that is no number in this format."""
    decimal, thousands = form.decimal, form.thousands
    if thousands:
        grouped = grouped_by(thousands, decimal)
        words = [
            "".join(w.replace(thousands, "").split()) if grouped.fullmatch(w) else w for w in words
        ]
    if decimal != ".":  # a point that is left may well separate thousands
        words = [word.replace(".", "?").replace(decimal, ".") for word in words]
    return pd.to_numeric(np.array(words, object), errors="coerce").astype(float)


def plain_spelling(cell: str) -> str:
    """Strip spaces and a whole number's .0, since programs write 7 as 7.0 beside a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFC", cell.strip()))


def _as_categories(cells: pd.Series, form: Format, match_case: bool | None) -> pd.Categorical:
    """Spellings that differ in case become the usual one, if all of the others are rare."""
    codes, distinct = pd.factorize(cells)
    words = [plain_spelling(cell) for cell in distinct]
    counts: Counter[str] = Counter()
    for word, count in zip(words, np.bincount(codes).tolist(), strict=True):
        if word not in form.gaps_in_text:
            counts[word] += count
    usual = {word.casefold(): word for word, _ in reversed(counts.most_common())}
    read_as = {word: usual[word.casefold()] for word in counts}
    odd = [(counts[word], counts[other]) for word, other in read_as.items() if word != other]
    are_rare = all(few == 1 < many or few <= RARE_SPELLING * many for few, many in odd)
    if match_case or (match_case is None and not are_rare):
        read_as = {word: word for word in counts}
    categories = sorted(set(read_as.values()), key=lambda word: (word.casefold(), word))
    return pd.Categorical([read_as.get(word) for word in words], categories)[codes]


def as_known_categories(cells: pd.Series, categories: list[str]) -> pd.Categorical:
    """By the exact spelling or, where that leaves no doubt, whatever the case. Others are NaN."""
    exact = {plain_spelling(word): word for word in categories}
    any_case = {spelling.casefold(): word for spelling, word in exact.items()}
    if len(any_case) < len(exact):
        any_case = {}
    words = [plain_spelling(str(cell)) for cell in cells]
    return pd.Categorical([exact.get(w, any_case.get(w.casefold())) for w in words], categories)


def in_numeric_order(classes: pd.Series, form: Format) -> pd.Series:
    """Sort classes that are all numbers by their value, so that 2 comes before 10."""
    numbers = read_numbers(list(classes.cat.categories), form)
    if np.isnan(numbers).any():
        return classes
    return classes.cat.reorder_categories(classes.cat.categories[numbers.argsort(kind="stable")])
