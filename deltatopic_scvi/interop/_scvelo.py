"""Write a velocity into an AnnData as scVelo and CellRank expect to find it."""

import importlib.util
import warnings

import numpy as np
from anndata import AnnData
from numpy.typing import NDArray

from .._keys import PROPORTIONS, TOPICS, velocity_genes_key

_N_NEIGHBORS = 30
_FEWEST_GENES = 5  # for a correlation between a velocity and the way to a neighbour
_SCVELO_RESULTS = ("graph", "graph_neg", "graph_uncertainties", "params")
_SCVELO_CELL_RESULTS = ("self_transition", "length", "confidence", "confidence_transition", "pseudotime")


def write_velocity(
    adata: AnnData,
    key: str,
    layers: dict[str, NDArray[np.float32]],
    trusted: NDArray[np.bool_],
    places: NDArray[np.integer],
) -> None:
    """Write `layers` and `trusted`, whose genes are the model's; `places` has their columns for `adata`'s, or -1."""
    import scanpy as sc  # slow to import, and training doesn't need it

    known = places >= 0
    in_order = np.array_equal(places, np.arange(layers[key].shape[1]))
    forget_velocity(adata, key)
    for name, values in layers.items():
        if name == key or name not in adata.layers:
            adata.layers[name] = values if in_order else values[:, places] * known
            adata.uns[TOPICS]["layers"] = sorted({*adata.uns[TOPICS]["layers"], name})
    adata.var[velocity_genes_key(key)] = moving = known & trusted[places]
    if moving.sum() < _FEWEST_GENES:
        warnings.warn(
            f"Only {moving.sum()} genes have a velocity that can be trusted: these counts show little or no "
            "direction in time. Plots scale their arrows up, so don't read those as trajectories.",
            stacklevel=3,
        )
        moving = known
    if "neighbors" not in adata.uns:
        with warnings.catch_warnings():
            # Its successor, `use`, doesn't exist before scanpy 1.13.
            warnings.filterwarnings("ignore", ".*use_rep", FutureWarning)
            sc.pp.neighbors(adata, min(_N_NEIGHBORS, adata.n_obs - 1), use_rep=PROPORTIONS)
    if not np.asarray(adata.layers[key]).any():  # scVelo fails on that
        return
    if importlib.util.find_spec("scvelo") is None:
        warnings.warn(
            "scVelo isn't installed, so the velocity graph that its plots need was not computed. "
            "Run `pip install scvelo` and call this again.",
            stacklevel=3,
        )
        return
    graph = adata.obsp.get("distances")
    if graph is not None and not (graph > 0).sum(1).all():
        warnings.warn(
            "Some cells have only exact copies as neighbours, which scVelo refuses, so its velocity graph was not "
            "computed. Drop the cells without counts, or run `sc.pp.neighbors` on another embedding first.",
            stacklevel=3,
        )
        return
    # Importing scVelo turns off every warning in the process.
    with warnings.catch_warnings():
        import scvelo

        scvelo.tl.velocity_graph(
            adata, vkey=key, gene_subset=adata.var_names[moving], n_jobs=1, show_progress_bar=False
        )


def forget_velocity(adata: AnnData, key: str) -> None:
    """Drop what scVelo derived from an earlier velocity of this name, or it would plot the old arrows."""
    for result in _SCVELO_RESULTS:
        adata.uns.pop(f"{key}_{result}", None)
    for name in {f"{key}_{result}" for result in _SCVELO_CELL_RESULTS}.intersection(adata.obs):
        del adata.obs[name]
    for embedding in [name for name in adata.obsm if name.startswith("X_")]:
        adata.obsm.pop(f"{key}_{embedding.removeprefix('X_')}", None)
