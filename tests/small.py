"""Small data sets and quick fits that the tests share."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from anndata import AnnData
from scipy import sparse

import deltatopic_scvi as dt
from deltatopic_scvi.data._matrix import CountMatrix

LAYERS = ("spliced", "unspliced")
ROOT = Path(__file__).parents[1]


def simulate(n_cells=300, n_genes=150, n_topics=3, **options):
    return dt.datasets.simulate(
        n_cells, n_genes, n_topics, **{"depth": (600, 300), "rho_density": 0.3} | options
    )


def build(adata, model_class=None, setup=None, **options):
    model_class = model_class or dt.DeltaTopic
    model_class.setup_anndata(adata, **(setup or {}))
    return model_class(adata, **{"n_topics": 3} | options)


def train(model, **options):
    model.train(**{"max_epochs": 5, "enable_progress_bar": False, "accelerator": "cpu"} | options)
    return model


def fit(adata, model_class=None, **options):
    return train(build(adata, model_class), **options)


def sparse_counts(matrix):
    return CountMatrix(AnnData(sparse.csr_matrix(np.asarray(matrix, dtype=np.float32))), None).read()


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
