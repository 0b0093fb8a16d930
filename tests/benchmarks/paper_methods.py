"""The methods in the paper's benchmark. None sees the truth."""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy import sparse
from sklearn.decomposition import NMF, PCA
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import StandardScaler, normalize

from deltatopic_scvi import BALSAM, DeltaTopic

LAYERS = ("spliced", "unspliced")


class Fit(NamedTuple):
    clusters: np.ndarray
    usage: np.ndarray
    """Cells x factors, by which factors are paired with the true topics."""
    rho: np.ndarray
    """Genes x factors, as is `delta`. A method that sees one layer gives one table for both."""
    delta: np.ndarray


def louvain(latent, seed):
    graph = nx.from_scipy_sparse_array(kneighbors_graph(latent, 15))
    clusters = np.empty(len(latent), int)
    for number, cells in enumerate(nx.community.louvain_communities(graph, seed=seed)):
        clusters[list(cells)] = number
    return clusters


def log_scaled(adata, layer):
    """Log counts at one depth, with unit variance: without it, the loadings rank genes by abundance."""
    logs = (normalize(adata.layers[layer], "l1") * adata.n_vars).log1p()
    return StandardScaler(with_mean=False).fit_transform(logs)


def against_typical(loadings):
    """Non-negative loadings less each gene's median, so that they can rank the genes that go down too."""
    return loadings - np.median(loadings, axis=1, keepdims=True)


def topic_model(model_class, setup, components):
    def fit(adata, n_topics, seed):
        model_class.setup_anndata(adata, **setup)
        model = model_class(adata, n_topics=n_topics)
        model.train(seed=seed, enable_progress_bar=False)
        theta = model.get_latent_representation()
        return Fit(theta.argmax(1), theta, *(model.get_loadings(name).to_numpy() for name in components))

    return fit


def pca(layers):
    def fit(adata, n_topics, seed):
        model = PCA(n_topics, svd_solver="arpack", random_state=seed)
        latent = model.fit_transform(sparse.hstack([log_scaled(adata, layer) for layer in layers], "csr"))
        clusters = louvain(latent, seed)
        usage = np.eye(clusters.max() + 1)[clusters]
        # A component mixes topics, so genes are ranked at each cluster's centre.
        spliced, *unspliced = np.split((normalize(usage.T, "l1") @ latent @ model.components_).T, len(layers))
        if unspliced:
            return Fit(clusters, usage, (spliced + unspliced[0]) / 2, spliced - unspliced[0])
        return Fit(clusters, usage, spliced, spliced)

    return fit


def nmf(adata, n_topics, seed):
    model = NMF(n_topics, random_state=seed)
    usage = model.fit_transform(log_scaled(adata, "spliced")) * np.linalg.norm(model.components_, axis=1)
    loadings = against_typical(normalize(model.components_).T)
    return Fit(louvain(normalize(usage), seed), usage, loadings, loadings)


def liger(python):
    def fit(adata, n_topics, seed):
        with tempfile.TemporaryDirectory() as folder:
            for layer in LAYERS:
                sparse.save_npz(Path(folder, layer), adata.layers[layer], compressed=False)
            script = Path(__file__).with_name("paper_liger.py")
            subprocess.run([python, "-W", "ignore", script, folder, str(n_topics), str(seed)], check=True)
            with np.load(Path(folder, "liger.npz")) as result:
                (shared, spliced, unspliced), usage = result["tables"], result["usage"].mean(0)
        sizes = np.linalg.norm(shared, axis=0).clip(1e-12)
        usage = usage * sizes
        return Fit(
            louvain(normalize(usage), seed), usage, against_typical(shared / sizes), spliced - unspliced
        )

    return fit


def methods(liger_python):
    return {
        "DeltaTopic": topic_model(DeltaTopic, {}, ("rho", "delta")),
        "BALSAM": topic_model(BALSAM, {"layer": "spliced"}, ("beta", "beta")),
        "PCA": pca(LAYERS[:1]),
        "PCA-concat": pca(LAYERS),
        "NMF": nmf,
        "LIGER": liger(liger_python),
    }
