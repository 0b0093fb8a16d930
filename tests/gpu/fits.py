"""Small fits that between them take every path through the start, training and the last step."""

import numpy as np
from anndata import AnnData
from mudata import MuData
from scipy import sparse

import deltatopic_scvi as dt
from tests import small
from tests.start.simulation import with_programs

N_CELLS = 240
NUISANCE = {
    "batch_key": "batch",
    "categorical_covariate_keys": ["site"],
    "continuous_covariate_keys": ["age"],
}


def counts():
    """Three types and a program that they share, in two batches, with covariates and an empty cell."""
    adata, rng = with_programs(3, n_cells=N_CELLS, n_genes=200, fold=5.0), np.random.default_rng(0)
    batch = rng.integers(2, size=N_CELLS)
    adata.obs["batch"], adata.obs["site"] = batch, rng.choice(["north", "south"], N_CELLS)
    adata.obs["age"] = rng.random(N_CELLS)
    molecules = rng.binomial(adata.X.toarray().astype(int), rng.uniform(0.6, 1, (2, 200))[batch])
    molecules[-1] = 0
    unspliced = rng.binomial(molecules, rng.uniform(0.2, 0.4, (3, 200))[adata.obs["label"]])
    adata.X = sparse.csr_matrix(molecules, dtype=np.float32)
    adata.layers["unspliced"] = sparse.csr_matrix(unspliced, dtype=np.float32)
    adata.layers["spliced"] = adata.X - adata.layers["unspliced"]
    return adata


def train(model, accelerator, **options):
    return small.train(model, accelerator=accelerator, **{"max_epochs": 2} | options)


def deltatopic(accelerator, **options):
    return train(small.build(counts(), setup=NUISANCE, n_topics=None), accelerator, **options)


def balsam(accelerator, **options):
    return train(small.build(counts(), dt.BALSAM), accelerator, **options)


def seeded_balsam(accelerator):
    adata = counts()
    seeds = {
        "program": list(adata.var_names[adata.varm["programs"][:, 0]]),
        "false": list(adata.var_names[::25]),
    }
    model = small.build(adata, dt.BALSAM, n_topics=8, inclusion_prior=seeds)
    return train(model, accelerator, train_size=0.9)


def modalities(accelerator, **options):
    """Some cells lack the proteins, and others the RNA."""
    rna = counts()
    rates = 20 * np.exp(2 * np.eye(3)[rna.obs["label"]].repeat(2, axis=1))
    protein = AnnData(np.random.default_rng(0).poisson(rates), obs=rna.obs.copy())
    protein.var_names = [f"CD{number}" for number in range(6)]
    mdata = MuData({"rna": rna[:-20].copy(), "protein": protein[20:].copy()})
    dt.BALSAM.setup_mudata(mdata, batch_key="batch", continuous_covariate_keys=["age"])
    return train(dt.BALSAM(mdata), accelerator, **options)


def the_papers_model_at_given_proportions(accelerator):
    adata = counts()
    model = small.build(adata, gene_bias="shared", proportion_prior="normal")
    model.to_device(accelerator)
    theta = np.eye(3)[adata.obs["label"]]
    model.train_to_proportions(theta, max_epochs=1, accelerator=accelerator, enable_progress_bar=False)
    return model


def query(accelerator):
    """A new batch and a new site, which lack some genes."""
    reference, new = train(small.build(counts(), dt.BALSAM, NUISANCE), "cpu"), counts()[:80, :-5].copy()
    new.obs["batch"], new.obs["site"] = 2, np.where(new.obs["site"] == "north", "north", "west")
    return train(dt.BALSAM.load_query_data(new, reference, accelerator=accelerator), accelerator)


def noisy(accelerator, **options):
    return train(small.build(counts(), dt.NoisyTopic, NUISANCE, n_topics=None), accelerator, **options)


def noisy_with_added_means(accelerator):
    return train(
        small.build(counts(), dt.NoisyTopic, NUISANCE, link="identity", dispersion="gene"), accelerator
    )


def noisy_clusters(accelerator):
    return train(small.build(counts(), dt.NoisyTopic, NUISANCE, membership="single"), accelerator)


def noisy_labels(accelerator):
    return train(small.build(counts(), dt.NoisyTopic, NUISANCE | {"labels_key": "label"}), accelerator)


FITS = [
    deltatopic,
    seeded_balsam,
    modalities,
    the_papers_model_at_given_proportions,
    query,
    noisy,
    noisy_with_added_means,
    noisy_clusters,
    noisy_labels,
]
EACH_LIKELIHOOD = [deltatopic, modalities, noisy]
