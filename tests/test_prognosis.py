"""From single-cell counts to survival in bulk cohorts."""

import pandas as pd
import pytest

import deltatopic_scvi as dt
from tests.tl.cohorts import planted_cohort


@pytest.mark.parametrize("planted", [0, 3])
def test_a_trained_delta_finds_the_planted_prognostic_topic_and_no_other(planted):
    adata = dt.datasets.simulate(1200, 600, 6, seed=planted, layer_offset_sd=1)
    dt.DeltaTopic.setup_anndata(adata)
    model = dt.DeltaTopic(adata, n_topics=6)
    model.train(seed=0, enable_progress_bar=False)
    weights = pd.Series(adata.varm["delta"][:, planted], adata.var_names)
    cohorts = {f"cohort_{seed}": planted_cohort(weights, seed=seed) for seed in range(3)}

    meta = dt.tl.survival(model.get_loadings("delta"), cohorts).meta.set_index("topic")

    topic = model.topics[model.get_latent_representation()[adata.obs["label"] == planted].mean(0).argmax()]
    assert meta.index[meta["qvalue"] < 0.05].tolist() == [topic]
    assert meta.loc[topic, "log_hr"] == pytest.approx(0.5, abs=0.2)
    assert not (dt.tl.survival(model.get_loadings("rho"), cohorts).meta["qvalue"] < 0.05).any()
