import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

from deltatopic_scvi import _keys
from deltatopic_scvi.pl import topic_colors

plt.switch_backend("Agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def annotated():
    """Three kinds of cell, each led by its own topic; the fourth topic leads nowhere."""
    rng = np.random.default_rng(0)
    names = ["ductal", "topic_1", "$beta^$", "topic_3"]
    kind = np.repeat([0, 1, 2], [200, 90, 10])
    proportions = 0.6 * np.eye(4)[kind] + 0.4 * rng.dirichlet(np.ones(4), len(kind))
    genes = [f"g{gene}" for gene in range(40)]
    adata = AnnData(
        obs=pd.DataFrame(index=[f"c{cell}" for cell in range(300)]), var=pd.DataFrame(index=genes)
    )
    adata.obs["kind"] = pd.Categorical.from_codes(kind, ["z", "$a_$", "m"])
    adata.obs[_keys.DOMINANT_TOPIC] = pd.Categorical.from_codes(kind, names)
    adata.obsm[_keys.PROPORTIONS] = proportions
    adata.uns[_keys.TOPICS] = {"names": names, "components": ["rho", "delta"]}
    adata.uns["topic_colors"] = list(topic_colors(names).values())
    rho = np.kron(np.eye(4), np.linspace(3, 1, 10)[:, None])
    for component, values in {"rho": rho, "delta": -rho[::-1] / 2}.items():
        adata.varm[_keys.loadings_key(component)] = pd.DataFrame(values, index=genes, columns=names)
    return adata
