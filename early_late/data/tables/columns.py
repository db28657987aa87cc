"""The cells of one column, as numbers or as categories."""

import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from early_late.data.tables.csv_file import NUMERIC_KINDS, CsvFile, Format

# A number with any separators, sign, currency, percent sign or short unit.
LOOKS_NUMERIC = re.compile(
    r"[-+−(]?[$€£]?\s?[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?"
    r"\s?([%$€£)-]|(?!st|nd|rd|th)[^\W\d]{1,3})?"
)
RARE_SPELLING = 0.05  # as a share of the usual one


@dataclass
class Column:
    name: str
    values: np.ndarray  # numbers, or positions in `categories`; NaN for a gap
    categories: list[str] | None = None
    unreadable: str = ""  # the first cell that is no number, and its row
    gap_words: Counter[str] = field(default_factory=Counter)  # such as NA, among categories
    merged: dict[str, str] = field(default_factory=dict)  # spellings, and what they were read as
    kept_apart: list[str] = field(default_factory=list)  # spellings that differ in case only

    @property
    def gaps(self) -> np.ndarray:
        return np.isnan(self.values)

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """How many of these rows each category has."""
        return np.bincount(self.values[rows].astype(int), minlength=len(self.categories or []))


def read_columns(
    files: list[CsvFile], names: list[str], categorical: set[str]
) -> dict[str, Column]:
    """The named columns, with the rows of the files one after the other."""
    as_text = set(categorical)
    for file in files:
        as_text |= {n for n, dtype in file.parsed.dtypes.items() if dtype.kind not in NUMERIC_KINDS}
    numeric = [name for name in names if name not in as_text]
    numbers = np.vstack([file.parsed[numeric].to_numpy(float) for file in files])
    columns = {name: Column(name, values) for name, values in zip(numeric, numbers.T, strict=True)}
    form, match_case = files[0].format, files[0].config.match_case
    for name, cells in cells_of(files, [name for name in names if name in as_text]).items():
        if name not in categorical and _looks_numeric(cells, form):
            columns[name] = as_numbers(name, cells, form)
        else:
            columns[name] = _as_categories(name, cells, form, match_case)
    return columns


def cells_of(files: list[CsvFile], names: list[str]) -> dict[str, np.ndarray]:
    parts = [file.cells(names) for file in files]
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _looks_numeric(cells: np.ndarray, form: Format) -> bool:
    # By distinct values: a placeholder such as "-" may well fill most rows.
    words = {cell.strip() for cell in pd.unique(cells)} - set(form.gaps_in_numbers)
    return 2 * sum(bool(LOOKS_NUMERIC.fullmatch(word)) for word in words) >= max(1, len(words))


def grouped_by(mark: str, decimal: str = ".") -> re.Pattern:
    """A number with this mark between its thousands, and nowhere else."""
    between = r"\s" if mark == " " else re.escape(mark)
    return re.compile(rf"[-+]?[1-9]\d{{0,2}}({between}\d{{3}})+({re.escape(decimal)}\d*)?")


def as_numbers(name: str, cells: np.ndarray, form: Format) -> Column:
    codes, distinct = pd.factorize(cells)
    words, gaps = [cell.strip() for cell in distinct], set(form.gaps_in_numbers)
    numbers = read_numbers(words, form)
    is_gap = np.array([word in gaps for word in words], bool)
    rows = np.flatnonzero((np.isnan(numbers) & ~is_gap)[codes])
    unreadable = f"{words[codes[rows[0]]][:40]!r} in data row {rows[0] + 1}" if len(rows) else ""
    return Column(name, np.where(is_gap, np.nan, numbers)[codes], unreadable=unreadable)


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


def _as_categories(name: str, cells: np.ndarray, form: Format, match_case: bool | None) -> Column:
    codes, distinct = pd.factorize(cells)
    words = [plain_spelling(cell) for cell in distinct]
    counts: Counter[str] = Counter()
    for word, count in zip(words, np.bincount(codes).tolist(), strict=True):
        counts[word] += count
    gap_words = Counter({word: counts.pop(word) for word in form.gaps_in_text if word in counts})
    del gap_words[""]
    merged, kept_apart = ({}, []) if match_case else _spellings(counts, match_case is False)
    categories = sorted(counts.keys() - merged.keys(), key=lambda word: (word.casefold(), word))
    positions = {category: position for position, category in enumerate(categories)}
    values = np.array([positions.get(merged.get(word, word), np.nan) for word in words], float)
    return Column(
        name, values[codes], categories, gap_words=gap_words, merged=merged, kept_apart=kept_apart
    )


def in_numeric_order(column: Column, form: Format) -> Column:
    """Sort classes that are all numbers by their value, so that 2 comes before 10."""
    assert column.categories is not None
    numbers = read_numbers(column.categories, form)
    if len(numbers) and not np.isnan(numbers).any():
        order, known = np.argsort(numbers, kind="stable"), ~column.gaps
        column.values[known] = np.argsort(order)[column.values[known].astype(int)]
        column.categories = [column.categories[position] for position in order]
    return column


def _spellings(counts: Counter[str], merge_all: bool) -> tuple[dict[str, str], list[str]]:
    """Of words that differ in case only: those to merge, or else some that stay apart."""
    alike = defaultdict(list)
    for word, _ in counts.most_common():
        alike[word.casefold()].append(word)
    merged = {}
    for usual, *others in alike.values():
        for word in others:
            is_a_slip = counts[word] == 1 < counts[usual]
            if not (merge_all or is_a_slip or counts[word] <= RARE_SPELLING * counts[usual]):
                return {}, [usual, *others]  # case matters in this column
            merged[word] = usual
    return merged, []
