"""Gene calls with samples as the replicates: `python -m tests.benchmarks.donors [--seeds N]`."""

import argparse
from itertools import product

import pandas as pd

import deltatopic_scvi as dt
from tests.posterior.donors import score, simulate


def measure(n_donors, seed):
    adata = simulate(n_donors, seed)
    for model_class, n_topics in product((dt.BALSAM, dt.DeltaTopic), (5, None)):
        model_class.setup_anndata(adata, batch_key="donor")
        model = model_class(adata, n_topics)
        model.train(enable_progress_bar=False)
        for component in model.components:
            for key in (None, "donor"):
                row = {
                    "donors": n_donors,
                    "n_topics": str(n_topics),
                    "component": component,
                    "sample_key": str(key),
                    "topics": model.n_topics,
                }
                yield row | score(model, component, sample_key=key)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    table = pd.DataFrame(row for n_donors in (4, 8) for seed in seeds for row in measure(n_donors, seed))
    print(table.groupby(["donors", "n_topics", "component", "sample_key"]).mean().round(3).to_string())
