"""Save a model of each class in the present format, for `test_saving` to open in every later release."""

import sys
from pathlib import Path

import deltatopic_scvi as dt
from deltatopic_scvi.model._storage import FORMAT_VERSION
from tests import small


def make(folder):
    for name in ("BALSAM", "DeltaTopic", "NoisyTopic"):
        adata = dt.datasets.simulate(
            90, 40, 3, depth=(600, 200), rho_density=0.4, delta_density=0.2, n_batches=2
        )
        adata.obs["age"] = range(90)
        setup = {"batch_key": "batch", "continuous_covariate_keys": ["age"]}
        model = small.train(small.build(adata, getattr(dt, name), setup, n_hidden=4), max_epochs=20)
        model.rename_topics({"topic_0": "first"})
        model.annotate()
        model.save(Path(folder) / name, overwrite=True, save_anndata=True, compression="gzip")


if __name__ == "__main__":
    make(sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "saved" / f"format_{FORMAT_VERSION}")
