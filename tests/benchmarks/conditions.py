"""The error rate, power and speed of `differential_usage`.

python -m tests.benchmarks.conditions {simulated,kang,speed}
"""

import argparse
import time
from itertools import combinations

import anndata
import numpy as np
import pandas as pd
from scipy import sparse, stats

import deltatopic_scvi as dt
from tests.reference import shared_path
from tests.tl.studies import study

FOLDS = {3: 2.0, 8: 1.6, 30: 1.3}


def both_tests(adata):
    means = dt.tl.topics_by_group(adata, ["condition", "sample"])
    ours = dt.tl.differential_usage(adata, "condition", sample_key="sample")["pvalue"]
    return ours.to_numpy() < 0.05, stats.ttest_ind(means.loc["ctrl"], means.loc["stim"]).pvalue < 0.05


def simulated(n_runs):
    kinds = {noise: {"noise": noise} for noise in ("lognormal", "uneven", "gamma")}
    kinds |= {"treated are small": {"by_size": True}, "4 topics": {"n_topics": 4}}
    rows = {}
    for name, options in kinds.items():
        for n, fold in FOLDS.items():
            null, changed = (
                np.mean(
                    [both_tests(study(n, fold=f, seed=seed, **options)) for seed in range(n_runs)], axis=0
                )
                for f in (1, fold)
            )
            rows[name, n] = {
                "null": null[0].mean(),
                "power": changed[0, 0],
                "t-test's power": changed[1, 0],
                "bystanders": changed[0, 1:].mean(),
                "t-test's bystanders": changed[1, 1:].mean(),
            }
    print(pd.DataFrame(rows).T.round(3).to_string())


def fitted_kang():
    adata = anndata.read_h5ad(shared_path("data/kang.h5ad"))
    adata.X = sparse.csr_matrix(adata.X)
    adata = adata[:, adata.X.getnnz(0) >= 20].copy()
    dt.BALSAM.setup_anndata(adata)
    model = dt.BALSAM(adata)
    model.train(enable_progress_bar=False)
    model.annotate(adata)
    return adata


def kang(adata):
    topic = adata.varm["loadings_beta"].loc[["ISG15", "IFIT1", "IFIT3", "MX1", "ISG20"]].sum().idxmax()
    result = dt.tl.differential_usage(
        adata, "condition", sample_key="sample", covariates=["donor"], groupby="cell_type"
    )
    result = result[result["topic"] == topic]
    print(result.to_string(index=False))
    print(
        f"Up at q < 0.05 in {len(result.query('qvalue < 0.05 and effect > 0'))} of {len(result)} cell types"
    )
    control = adata[adata.obs["condition"] == "ctrl"]
    control = anndata.AnnData(obs=control.obs.copy(), obsm={"X_topics": np.array(control.obsm["X_topics"])})
    first, *others = control.obs["donor"].dropna().unique()
    for groupby in (None, "cell_type"):
        pvalues = []
        for half in combinations(others, len(others) // 2):
            control.obs["half"] = control.obs["donor"].isin([first, *half])
            pvalues += list(
                dt.tl.differential_usage(control, "half", sample_key="donor", groupby=groupby)[
                    "pvalue"
                ].dropna()
            )
        print(
            f"Halves of the control donors, by {groupby}: {np.mean(np.less(pvalues, 0.05)):.1%} of {len(pvalues)}"
        )


def speed():
    adata = study(100, n_topics=32, cells=(1280, 12_800))
    adata.obs["type"] = pd.Categorical(np.random.default_rng(0).integers(20, size=adata.n_obs))
    for options in ({}, {"covariates": "donor", "groupby": "type"}):
        start = time.perf_counter()
        dt.tl.differential_usage(adata, "condition", sample_key="sample", **options)
        print(f"{adata.n_obs:,} cells, {options}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=["simulated", "kang", "speed"])
    parser.add_argument("--runs", type=int, default=400)
    given = parser.parse_args()
    {"simulated": lambda: simulated(given.runs), "kang": lambda: kang(fitted_kang()), "speed": speed}[
        given.job
    ]()
