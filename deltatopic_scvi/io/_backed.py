"""An h5ad or zarr whose matrices stay on disk, and which must not be overwritten meanwhile."""

import gc
import os
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import anndata
import zarr
from anndata import AnnData
from zarr.storage import LocalStore

from ._damage import sparse_format
from ._files import CONVERT_FIRST

ANNOTATIONS = ("obs", "var", "obsm", "varm", "obsp", "varp", "uns")

# The matrices of a backed zarr hold on to its store, so an entry lasts as long as they do.
_STORES_IN_USE: WeakValueDictionary[int, Any] = WeakValueDictionary()


def open_backed(root: Any, source: Path) -> AnnData:
    """The annotations in memory, with `X` and the layers on disk. `raw` is left out."""
    if hasattr(root["obs"], "shape"):
        raise ValueError(
            f"{source} was written by anndata before 0.7, too old to stay on disk. {CONVERT_FIRST}"
        )
    if isinstance(root, zarr.Group):
        _refuse_overwriting_stores_in_use()
        _STORES_IN_USE[id(root.store)] = root.store
    layers = root.get("layers", {})
    return AnnData(
        open_matrix(root["X"]) if "X" in root else None,
        layers={name: open_matrix(layers[name]) for name in layers},
        **{key: anndata.io.read_elem(root[key]) for key in ANNOTATIONS if key in root},
    )


def open_matrix(element: Any) -> Any:
    """A stored matrix that gives slices of itself."""
    if sparse_format(element):
        return anndata.io.sparse_dataset(element)
    if element.attrs.get("encoding-type") == "null":
        return None
    return element if hasattr(element, "shape") else anndata.io.read_elem(element)


@cache
def _refuse_overwriting_stores_in_use() -> None:
    """Give zarr the rule that HDF5 has: a file that is being read can't be opened for overwriting.

    anndata empties the store first, and then copies the matrices from it. Views, copies and `anndata.io` all
    write that way, so no method of one AnnData could stop it. They all go through these two calls.
    """
    for name in ("open", "open_group"):
        setattr(zarr, name, _unless_in_use(getattr(zarr, name)))


def _unless_in_use(open_store: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(open_store)
    def open_unless_in_use(store: Any = None, *args: Any, **options: Any) -> Any:
        folder = store.root if isinstance(store, LocalStore) else store
        if options.get("mode") == "w" and isinstance(folder, str | os.PathLike):
            _require_unused(Path(folder, options.get("path") or ""))
        return open_store(store, *args, **options)

    return open_unless_in_use


def _require_unused(folder: Path) -> None:
    def is_in_use() -> bool:
        return any(store.root.is_relative_to(folder.resolve()) for store in list(_STORES_IN_USE.values()))

    if is_in_use():
        gc.collect()  # an AnnData that the user has let go may still await collection
        if is_in_use():
            raise ValueError(
                f"Writing to {folder} would erase the counts that a backed AnnData reads from it. Call "
                "dt.io.write_annotations(adata, path) to add your results to it, or write to another path."
            )
