"""The largest input that we read, checked on what a header claims."""

MAX_CELLS = 100_000_000
MAX_GENES = 5_000_000
MAX_VALUES = 2**31 - 1  # in one array held in memory; also what 32-bit sparse indices can address
MAX_LOOM_ENTRIES = 10**11  # zeros included: a loom is dense, so each of them is scanned


def check_limit(source: object, claimed: int, limit: int, unit: str) -> None:
    """Refuse a `source` that claims more than `limit` of `unit`."""
    if claimed > limit:
        raise ValueError(
            f"{source} claims {claimed:,} {unit}, over the limit of {limit:,}. If it isn't damaged, split "
            "it, or save the counts as h5ad or zarr and read them with backed=True (--backed)."
        )


def check_shape(source: object, n_cells: int, n_genes: int) -> None:
    """Refuse a `source` that claims too many cells or genes."""
    check_limit(source, n_cells, MAX_CELLS, "cells")
    check_limit(source, n_genes, MAX_GENES, "genes")
