"""Results as files for people to read."""

from ._report import Report, check_options
from ._tables import write_csv, write_workbook

__all__ = ["Report", "check_options", "write_csv", "write_workbook"]
