"""From an AnnData or a MuData to checked, sparse minibatches of cells."""

from ._cells import Cells
from ._fields import CategoryField, Data, find_column
from ._minibatch import Minibatch, Rows
from ._registration import Registration

__all__ = [
    "CategoryField",
    "Cells",
    "Data",
    "Minibatch",
    "Registration",
    "Rows",
    "find_column",
]
