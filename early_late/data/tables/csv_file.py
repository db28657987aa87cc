"""A CSV file as pandas parses it, with the keys that say how."""

import csv
import lzma
import warnings
import zipfile
import zlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from early_late.base.errors import UserError, first_line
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


@dataclass(frozen=True)
class Format:
    """The dataset's keys of these names."""

    separator: str
    decimal: str
    skip_rows: int
    encoding: str
    header: bool = True
    thousands: str | None = None
    missing: list[str] | None = None

    def __post_init__(self) -> None:
        if len(self.column_mark) != 1 or len(self.decimal) != 1 or len(self.thousands_mark) > 1:
            raise UserError(
                "dataset.separator, dataset.decimal and dataset.thousands take one character "
                "each, or tab or space."
            )
        if self.thousands_mark == self.decimal_mark:
            raise UserError("dataset.thousands and dataset.decimal must differ. Remove one.")

    @property
    def column_mark(self) -> str:
        return SPELLED_OUT.get(self.separator, self.separator)

    @property
    def thousands_mark(self) -> str:
        return SPELLED_OUT.get(self.thousands or "none", self.thousands or "")

    @property
    def decimal_mark(self) -> str:
        return "," if self.thousands == "." and self.decimal == "." else self.decimal

    @property
    def gaps_in_numbers(self) -> list[str]:
        return ["", *MISSING, *(self.missing or [])]

    @property
    def gaps_in_text(self) -> list[str]:
        return ["", *(MISSING if self.missing is None else self.missing)]


class CsvFile:
    def __init__(self, name: str, config: Format) -> None:
        self.path, self.config = path_of(name), config
        if not self.path.is_file():
            raise UserError(f"{self.path} is not a file. Check the path.")
        if self.path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{self.path} is over the limit of 1 GiB. Use a sample of its rows.")
        # Without `thousands`, with which pandas would read 1,5 as 15.
        self.parsed = self.read(decimal=config.decimal_mark, na_values=config.gaps_in_numbers)
        self.parsed.columns = pd.Index(self._names())
        self._refuse_stray_quotes()

    def spell_columns_as(self, names: list[str]) -> None:
        """Another file may write the same names in another case."""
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
            "sep": config.column_mark,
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
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise UserError(
                f"Cannot read {self.path}: {first_line(error)}. If it is cut off or damaged, "
                "download or pack it again."
            ) from error
        except (ValueError, pd.errors.ParserWarning) as error:
            hint = "Remove the stray quote." if "inside string" in str(error) else LAYOUT_HINT
            raise UserError(
                f"The rows of {self.path} do not fit its header: {first_line(error)}\n{hint}"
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
        """Two of them make one cell of all the rows between them."""
        mark, marks_in_a_row = self.config.column_mark, self.parsed.shape[1] - 1
        for cell in pd.unique(self.parsed.select_dtypes(exclude="number").to_numpy().ravel()):
            lines = cell.splitlines() if isinstance(cell, str) else []
            if len(lines) < 2:
                continue
            whole_rows = [line.count(mark) for line in lines].count(marks_in_a_row)
            if whole_rows > len(lines) / 2 or cell.count(mark) == (len(lines) - 1) * marks_in_a_row:
                raise UserError(
                    f"A quote in line {self._line_ending_in(lines[0])} of {self.path} closes only "
                    f"{len(lines) - 1:,} lines later, and swallows the rows between. Remove both."
                )

    def _line_ending_in(self, start_of_cell: str) -> int:
        as_lines = {"sep": "\x1f", "names": [0], "header": None, "quoting": csv.QUOTE_NONE}
        lines = self.read(**as_lines, skiprows=0, skip_blank_lines=False, dtype=str)[0]
        return int(lines.str.endswith(f'"{start_of_cell}', na=False).argmax()) + 1


def find_columns(columns: pd.Index, names: list[str], key: str) -> list[str]:
    """The columns that the user means, whatever the letter case. `key` is where they named them."""
    found, unknown = [], []
    for name in names:
        alike = [name] if name in columns else [c for c in columns if _is_like(c, name)]
        if len(alike) == 1:
            found += alike
        else:
            unknown.append(name)
    if unknown:
        problem = f"there is no column {', '.join(map(repr, unknown))}"
        raise UserError(f"{key}: {problem}. {columns_and_hint(columns)}")
    return list(dict.fromkeys(found))


def columns_and_hint(columns: pd.Index) -> str:
    return f"The columns are {', '.join(repr(c[:80]) for c in columns[:40])}.\n{LAYOUT_HINT}"


def _is_like(column: str, name: str) -> bool:
    return column.casefold() == name.strip().casefold()
