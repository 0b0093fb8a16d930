"""How often enrichment calls random sets that match Hallmark's sets in expression.

python -m tests.benchmarks.enrichment
"""

import warnings

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import deltatopic_scvi as dt
from tests.reference import shared_path

HALLMARK = "data/gene_sets/h.all.v7.0.symbols.gmt"


def matched_sets(expression, n_rounds=5):
    """Hallmark's sets, with each gene swapped for one within 25 places of it in expression."""
    genes, rng, sets = expression.sort_values().index, np.random.default_rng(0), {}
    for line in shared_path(HALLMARK).read_text().splitlines():
        places = np.flatnonzero(genes.str.upper().isin(line.split("\t")[2:]))
        for _ in range(n_rounds):
            sets[len(sets)] = genes[(places + rng.integers(-25, 26, len(places))).clip(0, len(genes) - 1)]
    return sets


def score(loadings, expression):
    sets = matched_sets(expression)
    random = dt.tl.gsea(loadings, sets)
    random = random[random.groupby("topic")["es"].transform("any")]
    hallmark = dt.tl.gsea(loadings, shared_path(HALLMARK))
    interferon = hallmark[hallmark["gene_set"].str.contains("INTERFERON") & (hallmark["es"] > 0)]
    markers = dt.tl.marker_scores(loadings, sets)
    return {
        "topics": random["topic"].nunique(),
        "p < 0.05": (random["pvalue"] < 0.05).mean(),
        "p < 0.001": (random["pvalue"] < 0.001).mean(),
        "Hallmark calls": (hallmark["qvalue"] < 0.05).sum(),
        "best interferon q": interferon["qvalue"].min(),
        "largest mean marker score": markers.mean().abs().max(),
    }


def main():
    warnings.simplefilter("ignore")
    rows = {}
    for name in ("pbmc_facs", "kang"):
        adata = anndata.read_h5ad(shared_path(f"data/{name}.h5ad"))
        adata.X = sparse.csr_matrix(adata.X)
        adata.var_names = pd.Index(adata.var.get("symbol", adata.var_names).astype(str).to_numpy())
        adata = adata[:, (adata.X.getnnz(0) >= 20) & ~adata.var_names.duplicated()].copy()
        dt.BALSAM.setup_anndata(adata)
        model = dt.BALSAM(adata)
        model.train(enable_progress_bar=False)
        expression = pd.Series(np.ravel(adata.X.mean(0)), adata.var_names)
        loadings = model.get_loadings()
        rows[name, "as given"] = score(loadings, expression)
        loadings.attrs.clear()
        rows[name, "without expression"] = score(loadings, expression)
    print(pd.DataFrame(rows).T.to_string())


if __name__ == "__main__":
    main()
