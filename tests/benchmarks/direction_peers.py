"""scVelo's and VELOVI's velocities, each computed once and kept in the temporary folder."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scanpy as sc
import scvelo as scv
import scvi
from sklearn.preprocessing import minmax_scale

CACHE = Path(tempfile.gettempdir()) / "deltatopic_direction"
VELOVI_EPOCHS = 100  # of its default 500, to finish in minutes on one core


def with_moments(adata):
    """A copy prepared as scVelo does: genes with 20 shared counts, 30 components, 30 neighbours."""
    adata = adata.copy()
    adata.X = adata.layers["spliced"].copy()
    scv.pp.filter_genes(adata, min_shared_counts=20)
    scv.pp.normalize_per_cell(adata)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, 30)
    sc.pp.neighbors(adata, 30, n_pcs=30, transformer="sklearn")
    scv.pp.moments(adata, n_pcs=None, n_neighbors=None)
    return adata


def scvelo(prepared, mode):
    adata = prepared.copy()
    if mode == "dynamical":
        scv.tl.recover_dynamics(adata, n_jobs=1, show_progress_bar=False)
    scv.tl.velocity(adata, mode=mode)
    return adata.to_df("velocity"), adata.var["velocity_genes"]


def velovi(prepared, seed):
    """As its tutorial does: moments scaled to [0, 1], on scVelo's velocity genes. Velocities are scaled back."""
    adata = prepared.copy()
    ranges = pd.Series(np.ptp(adata.layers["Ms"], axis=0), adata.var_names)
    for layer in ("Ms", "Mu"):
        adata.layers[layer] = minmax_scale(adata.layers[layer])
    scv.tl.velocity(adata, mode="deterministic")
    adata = adata[:, adata.var["velocity_genes"] & (adata.var["velocity_gamma"] > 0)].copy()
    scvi.settings.seed = seed
    scvi.external.VELOVI.setup_anndata(adata, spliced_layer="Ms", unspliced_layer="Mu")
    model = scvi.external.VELOVI(adata)
    model.train(max_epochs=VELOVI_EPOCHS, enable_progress_bar=False, accelerator="cpu")
    velocity = model.get_velocity(n_samples=5) * ranges[adata.var_names]
    return velocity.reindex(columns=prepared.var_names), ranges.index.to_series().isin(adata.var_names)


def cached(name, peer, *arguments):
    """Cells x genes with NaN for genes that the peer leaves out, the genes that it trusts, and its CPU seconds."""
    path = CACHE / f"{name}.pkl"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        start = time.process_time()
        pd.to_pickle((*peer(*arguments), time.process_time() - start), path)
    return pd.read_pickle(path)
