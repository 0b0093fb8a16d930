"""Donors who share some effects, and each have others of their own."""

import numpy as np
from anndata import AnnData
from scipy import sparse
from scipy.special import softmax


def simulate(n_donors, seed, *, n_cells=2400, n_genes=600, n_topics=5, scatter=0.1, depth=1500):
    """`varm` has each component's shared effects. A third as many again of all effects are one donor's."""
    rng = np.random.default_rng(seed)
    label = rng.integers(n_topics, size=n_cells)
    donor = rng.choice(n_donors, n_cells, p=rng.dirichlet(np.full(n_donors, 8)))
    theta = rng.gamma(0.1 + 8 * np.eye(n_topics)[label])
    theta /= theta.sum(1, keepdims=True)
    shape, varm, layers, loadings = (n_genes, n_topics), {}, {}, 0
    for layer, component, density in (("unspliced", "rho", 0.12), ("spliced", "delta", 0.06)):
        effects = (rng.random(shape) < density) * rng.choice([-1, 1], shape) * rng.uniform(0.6, 1.8, shape)
        owner = np.where(rng.random(shape) < 1 / 3, rng.integers(n_donors, size=shape), -1)
        varm[component] = effects * (owner < 0)
        own = 1.5 * effects * (owner == np.arange(n_donors)[:, None, None])
        loadings = loadings + own + varm[component] + rng.normal(0, scatter, (n_donors, *shape))
        logits = rng.normal(size=n_genes) + rng.normal(0, 0.1, (n_donors, n_genes))[donor]
        for code in range(n_donors):
            logits[donor == code] += theta[donor == code] @ loadings[code].T
        means = softmax(logits, 1) * depth * (1 if layer == "spliced" else 0.5)
        layers[layer] = sparse.csr_matrix(
            rng.poisson(means * rng.gamma(10, 0.1, means.shape)), dtype=np.float32
        )
    adata = AnnData(layers["unspliced"], layers=layers, varm=varm)
    adata.obs["donor"], adata.obs["label"] = [f"donor_{code}" for code in donor], label
    return adata


def score(model, component, **options):
    """The share of the calls that are not shared effects, and the share of the shared effects that are called."""
    adata, table = model.adata, model.get_gene_table(component, **options)
    truth = adata.varm["rho" if component == "beta" else component]
    label_of = model.get_proportions().groupby(adata.obs["label"]).mean().idxmax()
    real = (
        truth[adata.var_names.get_indexer(table["gene"]), label_of[table["topic"]].to_numpy()]
        * table["effect"]
        > 0
    )
    right = table.assign(label=label_of[table["topic"]].to_numpy())[real].drop_duplicates(["gene", "label"])
    return {"false": 1 - real.mean(), "power": len(right) / np.count_nonzero(truth)}
