"""Tables whose names stay text in a spreadsheet."""

import math
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import xlsxwriter

_FORMULA_START = r"^(?=[=+\-@\t\r])"
_ROWS_A_SHEET = 1_048_575  # Excel's limit, less the header


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write the columns as UTF-8, with an apostrophe before any name that a spreadsheet would run."""
    text = [name for name, dtype in table.dtypes.items() if not pd.api.types.is_numeric_dtype(dtype)]
    table = table.assign(**{name: _inert(table[name]) for name in text})
    table.to_csv(path, index=False, header=list(_inert(pd.Series(table.columns))), float_format="%.6g")


def _inert(names: pd.Series) -> pd.Series:
    return names.astype(str).str.replace(_FORMULA_START, "'", regex=True)


def write_workbook(tables: Mapping[str, pd.DataFrame], path: Path) -> None:
    """Write one sheet a table. Its cells have types, so `SEPT2` cannot become a date as it can in a CSV."""
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        bold, as_text = book.add_format({"bold": True}), book.add_format({"num_format": "@"})
        for name, table in tables.items():
            for part, first in enumerate(range(0, max(len(table), 1), _ROWS_A_SHEET), 1):
                sheet = book.add_worksheet(name if part == 1 else f"{name} ({part})")
                sheet.freeze_panes(1, 0)
                sheet.set_column(0, table.shape[1] - 1, 16)
                for column, heading in enumerate(table):
                    sheet.write_string(0, column, str(heading), bold)
                rows = table.iloc[first : first + _ROWS_A_SHEET].itertuples(index=False)
                for row, values in enumerate(rows, 1):
                    for column, value in enumerate(values):
                        if isinstance(value, str):
                            sheet.write_string(row, column, value, as_text)
                        elif math.isfinite(value):
                            sheet.write_number(row, column, float(f"{value:.6g}"))
