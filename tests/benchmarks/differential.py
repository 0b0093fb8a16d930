"""How many calls of `differential_expression` are false: `python -m tests.benchmarks.differential`."""

from itertools import product

import numpy as np
import pandas as pd

import deltatopic_scvi as dt
from tests.ecosystem.models import true_log2_fold_change

DELTA = 0.25
MODELS = {
    "BALSAM": (dt.BALSAM, {}),
    "DeltaTopic": (dt.DeltaTopic, {}),
    "NoisyTopic": (dt.NoisyTopic, {}),
    "NoisyTopic, labelled": (dt.NoisyTopic, {"labels_key": "label"}),
}


def scores():
    for (name, (model_class, setup)), dispersion, seed in product(MODELS.items(), (None, 0.5), range(10, 15)):
        adata = dt.datasets.simulate(seed=seed, dispersion=dispersion)
        model_class.setup_anndata(adata, **setup)
        model = model_class(adata, n_topics=8)
        model.train(enable_progress_bar=False)
        result = model.differential_expression(None, "label", 0, 1, mode="change", delta=DELTA, silent=True)
        truth, called = (
            true_log2_fold_change(adata, "spliced", (0, 1))[result.index],
            result["is_de_fdr_0.05"],
        )
        yield {
            "model": name,
            "counts": "negative binomial" if dispersion else "Dirichlet-multinomial",
            "false": ((truth * np.sign(result["lfc_mean"]))[called] < DELTA).mean(),
            "twofold changes found": called[truth.abs() > 1].mean(),
        }


if __name__ == "__main__":
    print(pd.DataFrame(scores()).groupby(["model", "counts"]).mean().round(3))
