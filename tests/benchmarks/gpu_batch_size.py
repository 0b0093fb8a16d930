"""Whether a fit is as good at a card's default batch size as at the CPU's. It runs on the CPU.

python -m tests.benchmarks.gpu_batch_size
"""

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from deltatopic_scvi.train._minibatches import default_batch_size

N_CELLS, N_GENES = 50_000, 1000
TYPE_SIZES = np.geomspace(100, 1, 12)


def quality(adata, batch_size):
    dt.DeltaTopic.setup_anndata(adata)
    model = dt.DeltaTopic(adata)
    model.train(accelerator="cpu", batch_size=batch_size, enable_progress_bar=False)
    theta, truth = model.get_latent_representation(refine=False), adata.obsm["theta"]
    correlations = np.corrcoef(truth.T, theta.T)[: truth.shape[1], truth.shape[1] :]
    true, found = linear_sum_assignment(correlations, maximize=True)
    figures = {
        "batch size": batch_size,
        "epochs": model.n_epochs,
        "topics": model.n_topics,
        "negative ELBO": model.history["elbo_train"].iloc[-1, 0],
        "NMI": normalized_mutual_info_score(adata.obs["label"], theta.argmax(1)),
        "worst topic's correlation": correlations[true, found].min(),
    }
    for component in model.components:
        real = adata.varm[component][:, true] != 0
        called = model.get_inclusion_probabilities(component).to_numpy()[:, found] > 0.9
        figures[f"{component} recall"] = called[real].mean()
        figures[f"{component} false share"] = 1 - real[called].mean()
    return figures


if __name__ == "__main__":
    adata = dt.datasets.simulate(N_CELLS, N_GENES, len(TYPE_SIZES), topic_sizes=TYPE_SIZES, depth_sd=0.4)
    sizes = {kind: default_batch_size(N_CELLS, torch.device(kind)) for kind in ("cpu", "cuda")}
    print(pd.DataFrame({kind: quality(adata, size) for kind, size in sizes.items()}).round(4))
