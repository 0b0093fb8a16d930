"""Simulated bulk cohorts in which one topic decides survival."""

import numpy as np
import pandas as pd
from anndata import AnnData


def planted_cohort(weights, *, log_hr=0.5, n_samples=200, seed=0):
    """Log expression of the genes in `weights`; the hazard rises by `log_hr` per SD of their score."""
    rng = np.random.default_rng(seed)
    expression = rng.uniform(5, 10, len(weights)) + rng.normal(size=(n_samples, len(weights)))
    score = expression @ weights.to_numpy()
    death = rng.exponential(500 * np.exp(-log_hr * (score - score.mean()) / score.std()))
    last_visit = rng.uniform(100, 2000, n_samples)
    obs = pd.DataFrame(
        {"time": np.ceil(np.minimum(death, last_visit)), "event": (death <= last_visit).astype(int)},
        index=[f"patient_{sample}" for sample in range(n_samples)],
    )
    return AnnData(expression, obs=obs, var=pd.DataFrame(index=weights.index))
