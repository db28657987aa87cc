"""A CSV file as pandas parses it, with the keys that say how."""

import warnings
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from early_late.base.errors import UserError, first_line
from early_late.config.dataset_keys import DatasetConfig
from early_late.data.datasets import path_of

MAX_FILE_BYTES = 1 << 30
# pandas' own list has "None", which is a real category more often than not.
MISSING = ["NA", "N/A", "#N/A", "NaN", "NULL", "na", "n/a", "nan", "null", "?"]
NUMERIC_KINDS = "fiub"  # of NumPy's dtypes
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
        if len(self.separator) != 1 or len(self.decimal) != 1 or len(self.thousands) > 1:
            raise UserError(
                "dataset.separator, dataset.decimal and dataset.thousands take one character "
                "each, or tab or space."
            )
        if self.thousands == self.decimal:
            raise UserError("dataset.thousands and dataset.decimal must differ. Remove one.")


class CsvFile:
    def __init__(self, name: str, config: DatasetConfig) -> None:
        self.path, self.config, self.format = path_of(name), config, Format(config)
        if not self.path.is_file():
            raise UserError(f"{self.path} is not a file. Check the path.")
        if self.path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{self.path} is over the limit of 1 GiB. Use a sample of its rows.")
        # Without `thousands`, with which pandas would read 1,5 as 15.
        self.parsed = self.read(decimal=self.format.decimal, na_values=self.format.gaps_in_numbers)
        self.parsed.columns = pd.Index(self._names())
        self._refuse_stray_quotes()

    def spell_columns_as(self, names: list[str]) -> None:
        """Rename columns to these names, which this file may write in another case."""
        own = find_columns(self.parsed.columns, names, str(self.path))
        self.parsed = self.parsed.rename(columns=dict(zip(own, names, strict=False)))

    def cells(self, names: list[str]) -> dict[str, np.ndarray]:
        """These columns as they are written."""
        positions = sorted({self.parsed.columns.get_loc(name) for name in names})
        if not positions:
            return {}
        text = self.read(usecols=positions, dtype=object, na_filter=False).to_numpy()
        return dict(zip(self.parsed.columns[positions], text.T, strict=True))

    def read(self, **options: Any) -> pd.DataFrame:
        config = self.config
        layout = {
            "sep": self.format.separator,
            "skiprows": config.skip_rows,
            "header": 0 if config.header else None,
            "encoding": config.encoding,
            "skipinitialspace": True,
            "index_col": False,
            "keep_default_na": False,
            "low_memory": False,
        }
        try:
            with warnings.catch_warnings():
                # pandas only warns when it cuts off rows that are longer than the header.
                warnings.simplefilter("error", pd.errors.ParserWarning)
                return pd.read_csv(self.path, **layout | options)
        except (UnicodeError, LookupError) as error:
            raise UserError(
                f"{self.path} is not {config.encoding} text. Save it as CSV UTF-8, or set "
                "dataset.encoding (such as cp1252 or utf-16)."
            ) from error
        except (ValueError, pd.errors.ParserWarning) as error:
            hint = "Remove the stray quote." if "inside string" in str(error) else LAYOUT_HINT
            raise UserError(
                f"The rows of {self.path} do not fit its header: {first_line(error)}\n{hint}"
            ) from error
        except Exception as error:  # each kind of archive has its own
            raise UserError(
                f"Cannot read {self.path}: {first_line(error)}. If it is cut off or damaged, "
                "download or pack it again."
            ) from error

    def _names(self) -> list[str]:
        if not self.config.header:
            return [str(name) for name in self.parsed.columns]
        # As they are written, since pandas renames a repeated header to name.1.
        header = self.read(header=None, nrows=1, dtype=object, na_filter=False).iloc[0]
        names = [name.strip() or f"{UNNAMED}{number}" for number, name in enumerate(header)]
        [(name, count)] = Counter(names).most_common(1)
        if count > 1:
            raise UserError(
                f"{self.path} has two columns named {name!r}. Rename one.\n{LAYOUT_HINT}"
            )
        return names

    def _refuse_stray_quotes(self) -> None:
        """Refuse a cell that holds whole rows, as two stray quotes make one."""
        mark, marks_in_a_row = self.format.separator, self.parsed.shape[1] - 1
        text = self.parsed.select_dtypes(exclude="number").to_numpy()
        for cell in pd.unique(text.ravel()):
            lines = cell.splitlines() if isinstance(cell, str) else []
            if len(lines) < 2:
                continue
            whole_rows = [line.count(mark) for line in lines].count(marks_in_a_row)
            if whole_rows > len(lines) / 2 or cell.count(mark) == (len(lines) - 1) * marks_in_a_row:
                row = np.argwhere(text == cell)[0, 0]
                raise UserError(
                    f"A quote in data row {row + 1} of {self.path} closes only {len(lines) - 1:,} "
                    "lines later, and swallows the rows between. Remove both."
                )


def find_columns(columns: pd.Index, names: list[str], key: str) -> list[str]:
    """The columns that the user means, whatever the letter case. `key` is where they named them."""
    found = []
    for name in names:
        folded = name.strip().casefold()
        alike = [name] if name in columns else [c for c in columns if c.casefold() == folded]
        if len(alike) != 1:
            raise UserError(f"{key}: there is no column {name!r}. {columns_and_hint(columns)}")
        found += alike
    return list(dict.fromkeys(found))


def columns_and_hint(columns: pd.Index) -> str:
    return f"The columns are {', '.join(repr(c[:80]) for c in columns[:40])}.\n{LAYOUT_HINT}"
