"""A CSV file as pandas parses it, with the keys that say how."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from early_late.base.errors import UserError, first_line, listed
from early_late.config.schema import DatasetConfig
from early_late.data.datasets import path_of

MAX_FILE_BYTES = 1 << 30
# pandas' own list has "None", which is a real category more often than not.
MISSING = ["NA", "N/A", "#N/A", "NaN", "NULL", "na", "n/a", "nan", "null", "?"]
UNNAMED = "Unnamed: "  # how pandas begins the name of a column without a header
LAYOUT_HINT = (
    "For another layout, set dataset.separator (such as ';' or tab), dataset.decimal=, for decimal "
    "commas, dataset.skip_rows for lines above the header, or dataset.header=false if there is "
    "none: the columns are then named 0, 1, 2 and so on."
)
SPELLED_OUT = {"tab": "\t", r"\t": "\t", "space": " ", "none": ""}


class Format:
    """The marks and the words for gaps that a config's keys stand for."""

    def __init__(self, config: DatasetConfig) -> None:
        self.separator = SPELLED_OUT.get(str(config.separator), str(config.separator))
        self.thousands = SPELLED_OUT.get(config.thousands or "", config.thousands or "")
        self.decimal = "," if config.thousands == config.decimal == "." else str(config.decimal)
        self.gaps_in_numbers = ["", *MISSING, *(config.missing or [])]
        self.gaps_in_text = ["", *(MISSING if config.missing is None else config.missing)]
        if len(self.separator) != 1:
            raise UserError("dataset.separator takes one character, or tab or space.")
        if self.thousands == self.decimal:
            raise UserError("dataset.thousands and dataset.decimal must differ. Remove one.")


class CsvFile:
    def __init__(self, name: str | None, config: DatasetConfig, key: str = "dataset.path") -> None:
        self.path, self.config, self.format = path_of(name, key), config, Format(config)
        if self.path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{self.path} is over the limit of 1 GiB. Use a sample of its rows.")
        # Without `thousands`, with which pandas would read 1,5 as 15.
        self.parsed = self.read(decimal=self.format.decimal, na_values=self.format.gaps_in_numbers)
        self.parsed.columns = self._header() if config.header else self.parsed.columns.astype(str)
        self._refuse_stray_quotes()

    def cells(self, names: list[str]) -> pd.DataFrame:
        """These columns as they are written."""
        positions = np.flatnonzero(self.parsed.columns.isin(names)).tolist()
        if not positions:
            return pd.DataFrame()
        text = self.read(usecols=positions, dtype=object, na_filter=False)
        return text.set_axis(self.parsed.columns[positions], axis=1)

    def read(self, **options: Any) -> pd.DataFrame:
        options.setdefault("header", 0 if self.config.header else None)
        try:
            # pandas only warns when it cuts off rows that are longer than the header.
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
                return pd.read_csv(
                    self.path,
                    sep=self.format.separator,
                    skiprows=self.config.skip_rows,
                    encoding=self.config.encoding,
                    skipinitialspace=True,
                    index_col=False,
                    keep_default_na=False,
                    low_memory=False,
                    **options,
                )
        except (UnicodeError, LookupError) as error:
            hint = "Save it as CSV UTF-8, or set dataset.encoding (such as cp1252 or utf-16)."
            raise UserError(f"{self.path} is not {self.config.encoding} text. {hint}") from error
        except Exception as error:  # each kind of archive has its own
            hint = f"Mend it if it is cut off or has a stray quote. {LAYOUT_HINT}"
            raise UserError(f"Cannot read {self.path}: {first_line(error)}\n{hint}") from error

    def _header(self) -> pd.Index:
        """As it is written, since pandas renames a repeated name to name.1."""
        cells = self.read(header=None, nrows=1, dtype=object, na_filter=False).iloc[0]
        names = pd.Index([cell.strip() or f"{UNNAMED}{place}" for place, cell in enumerate(cells)])
        if repeated := list(names[names.duplicated()]):
            raise UserError(f"Two columns are named {repeated[0]!r}. Rename one.\n{LAYOUT_HINT}")
        return names

    def _refuse_stray_quotes(self) -> None:
        """Refuse a cell that holds whole rows, as two stray quotes make one."""
        mark, marks_in_a_row = self.format.separator, self.parsed.shape[1] - 1
        text = self.parsed.select_dtypes(exclude="number").to_numpy()
        for cell in map(str, pd.unique(text.ravel())):
            marks = [line.count(mark) for line in cell.splitlines()]
            are_rows = marks.count(marks_in_a_row) > len(marks) / 2
            if len(marks) > 1 and (are_rows or sum(marks) == (len(marks) - 1) * marks_in_a_row):
                raise UserError(
                    f"A quote in data row {np.argwhere(text == cell)[0, 0] + 1} of {self.path} "
                    f"closes {len(marks) - 1:,} lines later, swallowing those rows. Remove both."
                )


def find_columns(columns: pd.Index, names: list[str], key: str) -> list[str]:
    """The columns that the user means, whatever the letter case. `key` is where they named them."""
    found = []
    for name in names:
        folded = name.strip().casefold()
        alike = [name] if name in columns else [c for c in columns if c.casefold() == folded]
        if len(alike) != 1:
            cause = f"there is no column {name!r}" if name else "name a column"
            known = listed([repr(column[:80]) for column in columns], 40)
            raise UserError(f"{key}: {cause}. The columns are {known}.\n{LAYOUT_HINT}")
        found += alike
    return list(dict.fromkeys(found))


def spelled_as(table: pd.DataFrame, names: list[str], key: str) -> pd.DataFrame:
    """Rename columns to these names, which the table may write in another case."""
    own = find_columns(table.columns, names, key)
    return table.rename(columns=dict(zip(own, names, strict=False)))
