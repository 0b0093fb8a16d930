"""Gene calls with samples as the replicates: `python -m tests.benchmarks.donors [--seeds N]`."""

import argparse
from itertools import product

import pandas as pd

import deltatopic_scvi as dt
from tests.posterior.donors import score, simulate


def measure(n_donors, seed):
    adata = simulate(n_donors, seed)
    for model_class, batch_key in product((dt.BALSAM, dt.DeltaTopic), ("donor", None)):
        model_class.setup_anndata(adata, batch_key=batch_key)
        model = model_class(adata)
        model.train(enable_progress_bar=False)
        for component in model.components:
            for key in (None, "donor"):
                row = {
                    "donors": n_donors,
                    "batch_key": str(batch_key),
                    "component": component,
                    "sample_key": str(key),
                    "topics": model.n_topics,
                }
                yield row | score(model, component, sample_key=key)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    table = pd.DataFrame(row for n_donors in (2, 4, 8) for seed in seeds for row in measure(n_donors, seed))
    print(table.groupby(["donors", "batch_key", "component", "sample_key"]).mean().round(3).to_string())
