"""Tiny models, trained once for all the tests that only read them."""

from functools import cache

import numpy as np
import pandas as pd
import scanpy as sc
from scipy.special import softmax

import deltatopic_scvi as dt

NAMES = ("BALSAM", "DeltaTopic", "NoisyTopic")
N_CELLS, N_GENES, N_TOPICS = 240, 60, 3


def simulated():
    """As users have it: raw counts in the layers, and a normalised X that no model may read."""
    adata = dt.datasets.simulate(
        N_CELLS, N_GENES, N_TOPICS, depth=(600, 200), rho_density=0.3, delta_density=0.2, n_batches=2
    )
    adata.obs["label"] = adata.obs["label"].cat.rename_categories(["a", "b", "c"])
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    return adata


def untrained(name, adata=None, **setup):
    adata, model_cls = simulated() if adata is None else adata, getattr(dt, name)
    layer = {} if name == "DeltaTopic" else {"layer": "spliced"}
    model_cls.setup_anndata(adata, batch_key="batch", **layer, **setup)
    return model_cls(adata, n_topics=N_TOPICS)


@cache
def trained(name):
    model = untrained(name)
    model.train(max_epochs=15, enable_progress_bar=False)
    return model


def true_log2_fold_change(adata, layer, groups="ab"):
    loadings = adata.varm["rho"] + (adata.varm["delta"] if layer == "spliced" else 0)
    logits = adata.obsm["theta"] @ loadings.T + adata.varm[f"{layer}_bias"].mean(1)
    a, b = (np.log2(softmax(logits[adata.obs["label"] == group], 1)).mean(0) for group in groups)
    return pd.Series(a - b, adata.var_names)
