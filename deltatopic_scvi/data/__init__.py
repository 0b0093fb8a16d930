"""From an AnnData to checked, sparse blocks of cells."""

from ._cells import Cells, Rows, Tensors, cells_in_cache, move, take
from ._fields import CategoryField, CountsField, category_codes
from ._genes import align_genes

__all__ = [
    "CategoryField",
    "Cells",
    "CountsField",
    "Rows",
    "Tensors",
    "align_genes",
    "category_codes",
    "cells_in_cache",
    "move",
    "take",
]
