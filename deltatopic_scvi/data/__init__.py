"""From an AnnData to checked, sparse blocks of cells."""

from ._cells import Cells, Rows, Tensors, move, take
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
    "move",
    "take",
]
