"""Simulated studies of topic proportions, with samples in two conditions."""

import numpy as np
import pandas as pd
from anndata import AnnData


def study(n_a_side, *, fold=1.0, n_topics=10, cells=(40, 400), noise="lognormal", by_size=False, seed=0):
    """`topic_0` is `fold` times as high in the treated samples. With `by_size`, those are the small ones."""
    rng, n = np.random.default_rng(seed), 2 * n_a_side
    treated = np.arange(n) >= n_a_side
    sizes = np.where(treated, *cells) if by_size else np.geomspace(*cells, n).astype(int)[rng.permutation(n)]
    base = rng.dirichlet(np.full(n_topics, 2.0))
    base[0] = 1 / n_topics
    if noise == "gamma":
        shares = rng.gamma(60 * base, size=(n, n_topics))
    else:
        spread = 0.3 * (rng.lognormal(0, 0.5, n_topics) if noise == "uneven" else 1)
        shares = base * rng.lognormal(0, spread, (n, n_topics))
    shares[treated, 0] *= fold
    sample = np.arange(n).repeat(sizes)
    theta = rng.gamma((shares / shares.sum(axis=1, keepdims=True))[sample]) + 1e-12
    obs = pd.DataFrame(
        {
            "sample": pd.Categorical(sample),
            "condition": pd.Categorical.from_codes(treated[sample].astype(int), ["ctrl", "stim"]),
            "donor": pd.Categorical(sample % n_a_side),
        },
        np.arange(len(sample)).astype(str),
    )
    return AnnData(obs=obs, obsm={"X_topics": theta / theta.sum(axis=1, keepdims=True)})
