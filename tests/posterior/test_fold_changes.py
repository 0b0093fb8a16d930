import numpy as np
import pytest
import torch
from anndata import AnnData
from scipy import sparse

import deltatopic_scvi as dt
from deltatopic_scvi.posterior._fold_changes import shown_share
from deltatopic_scvi.posterior._results import TopicCounts
from deltatopic_scvi.posterior._topic_counts import Extent


def shown(effects, means, n_programs=0, together=None, marks_types=True):
    """Of one gene, in topics whose cells have a million molecules."""
    effects, means = torch.tensor([effects]).float(), torch.tensor([means]).float()
    n_topics = effects.shape[1]
    effects, means = torch.cat([effects, 0 * effects]), torch.cat([means, 1e6 - means])
    is_program = torch.arange(n_topics) >= n_topics - n_programs
    together = torch.eye(n_topics) if together is None else torch.tensor(together)
    counts = TopicCounts(means, means, torch.full((n_topics,), 1e9))
    extent = Extent(is_program, torch.ones(n_topics), together)
    return (effects * shown_share(effects, [counts], extent, marks_types=marks_types))[0].numpy()


def test_a_gene_of_one_type_keeps_its_fold_but_for_five_molecules_per_million():
    assert shown([np.log(10), 0, 0], [950, 95, 95]) == pytest.approx([np.log(955 / 100), 0, 0], abs=1e-4)
    assert shown([-np.log(10), 0, 0], [95, 950, 950])[0] == pytest.approx(np.log(100 / 955), abs=1e-4)


def test_what_other_types_add_is_added_to_both_levels():
    effects, means = [np.log(11), np.log(5), 0, 0, 0], [1100, 500, 100, 100, 100]
    expected = [np.log((1105 + 100) / (105 + 100)), np.log((505 + 250) / (105 + 250)), 0, 0, 0]
    assert shown(effects, means) == pytest.approx(expected, abs=1e-4)
    assert shown(effects, means, marks_types=False)[0] == pytest.approx(np.log(1105 / 105), abs=1e-4)


def test_a_program_shows_only_in_the_types_that_have_the_gene():
    together = [[1, 0, 0], [0, 1, 0], [0.25, 0.75, 1]]
    found = shown([0, 0, np.log(4)], [1000, 0, 1000], 1, together)[2]
    assert found == pytest.approx(0.25 * np.log(4005 / 1005), abs=1e-3)


def test_a_types_own_genes_lead_those_of_its_lineage():
    rng, n_types = np.random.default_rng(0), 7
    own = np.arange(600)[:, None] // 20 == np.arange(n_types)
    lineage = (np.arange(600)[:, None] >= 580) & (np.arange(n_types) < 3)
    profiles = rng.lognormal(0, 0.5, (600, 1)) * np.exp(2.0 * own + 2.8 * lineage)
    labels = rng.integers(n_types, size=1400)
    adata = AnnData(sparse.csr_matrix(rng.poisson(profiles.T[labels]), dtype=np.float32))
    dt.BALSAM.setup_anndata(adata)
    model = dt.BALSAM(adata)
    model.train(enable_progress_bar=False)
    loadings, proportions = model.get_loadings(), model.get_latent_representation()
    called = model.get_gene_table(direction="up")
    for label in range(3):
        topic = model.topics[proportions[labels == label].mean(0).argmax()]
        assert set(loadings[topic].nlargest(20).index) == set(adata.var_names[own[:, label]])
        assert set(adata.var_names[580:]) <= set(called.gene[called.topic == topic])
