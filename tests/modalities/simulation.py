"""Cells with RNA, proteins and chromatin, whose noise isn't the model's, and the score of a model's calls."""

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse


def simulate(n_cells=600, n_genes=300, n_proteins=12, n_peaks=1500, n_types=5, *, seed=0, **options):
    """`obs["label"]` has the types, and each modality's `varm["effects"]` the truth.

    With `twins`, the first two types differ in proteins alone. `missing` is the share of cells that lack each
    modality, and `background_sd` that of the log of each cell's background. Peaks are open or closed.
    """
    options = {
        "twins": False,
        "missing": 0.0,
        "background_sd": 0.6,
        "strength": 1.0,
        "batch_sd": 0.0,
    } | options
    rng = np.random.default_rng(seed)
    label, batch = rng.integers(n_types, size=n_cells), rng.integers(2, size=n_cells)

    def by_batch(n_features):
        return rng.lognormal(0, options["batch_sd"], (2, n_features))[batch]

    def sequenced(n_features, depth):
        shape = (n_features, n_types)
        effects = (rng.random(shape) < 0.08) * rng.choice([-1, 1, 1], shape) * rng.uniform(0.7, 2, shape)
        if options["twins"]:
            effects[:, 1] = effects[:, 0]
        effects *= options["strength"]
        rates = rng.lognormal(0, 1, n_features) * np.exp(effects.T)[label] * by_batch(n_features)
        return rates / rates.sum(1, keepdims=True) * depth * rng.lognormal(0, 0.4, (n_cells, 1)), effects

    means, of_genes = sequenced(n_genes, 1.5 * n_genes)
    rna = rng.poisson(means * rng.gamma(5, 1 / 5, means.shape))
    means, of_peaks = sequenced(n_peaks, 0.05 * n_peaks)
    atac = rng.poisson(means) > 0

    # Each protein marks one type, and the last sixth none.
    marks = np.arange(n_proteins)[:, None] % n_types == np.arange(n_types)
    bound = marks * rng.uniform(10, 60, (n_proteins, 1)) * options["strength"]
    bound[n_proteins - n_proteins // 6 :] = 0
    background, staining = (rng.lognormal(0, sd, (n_cells, 1)) for sd in (options["background_sd"], 0.3))
    means = (
        rng.lognormal(3.5, 0.7, n_proteins) * (background + staining * bound.T[label]) * by_batch(n_proteins)
    )
    protein = rng.poisson(means * rng.lognormal(0, rng.uniform(0.2, 0.45, n_proteins), means.shape))

    obs = pd.DataFrame({"label": label, "batch": batch}, [f"cell{i}" for i in range(n_cells)]).astype(
        "category"
    )
    parts, turn = {}, rng.random(n_cells)
    truths = {"rna": (rna, of_genes), "protein": (protein, np.log1p(bound)), "atac": (atac, of_peaks)}
    for number, (name, (counts, effects)) in enumerate(truths.items()):
        var = pd.DataFrame(index=[f"{name}{i}" for i in range(len(effects))])
        part = AnnData(
            sparse.csr_matrix(counts, dtype=np.float32), obs.copy(), var, varm={"effects": effects}
        )
        parts[name] = part[(turn - number / 3) % 1 >= options["missing"]].copy()
    mdata = MuData(parts)
    mdata.obs[list(obs)] = obs.loc[mdata.obs_names]
    return mdata


def score_calls(model, mdata):
    """For each modality: the number of calls at 5%, the share that is false or of the wrong sign, and the power."""
    type_of, scores = model.get_proportions().groupby(mdata.obs["label"], observed=True).mean().idxmax(), {}
    for name in model.modalities:
        calls, part = model.get_gene_table(modality=name), mdata[name]
        places = part.var_names.get_indexer(calls["gene"]), type_of[calls["topic"]].to_numpy(int)
        is_right = part.varm["effects"][places] * calls["effect"].to_numpy() > 0
        scores[name] = {
            "calls": len(calls),
            "false": (~is_right).sum() / max(len(calls), 1),
            "power": is_right.sum() / max(np.count_nonzero(part.varm["effects"]), 1),
        }
    return pd.DataFrame(scores).T
