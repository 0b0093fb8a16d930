"""Results as files for people to read."""

from ._report import Report, check_options, settings_of
from ._tables import write_csv, write_workbook

__all__ = ["Report", "check_options", "settings_of", "write_csv", "write_workbook"]
