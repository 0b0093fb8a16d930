import numpy as np
import pytest
from anndata import AnnData
from mudata import MuData
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests import small

pytestmark = pytest.mark.filterwarnings("ignore:From 0.4")


@pytest.fixture
def mdata(counts):
    """Two proteins mark each topic. The first 50 cells lack them, the last 50 lack RNA, and the order differs."""
    rates = 20 * np.exp(2 * counts.obsm["theta"].repeat(2, axis=1))
    protein = AnnData(np.random.default_rng(0).poisson(rates), obs=counts.obs[["label"]].copy())
    protein.var_names = [f"CD{i}" for i in range(6)]
    counts.obs["run"] = protein.obs["run"] = np.arange(300) % 2
    return MuData({"protein": protein[:49:-1].copy(), "rna": counts[:250].copy()})


@pytest.mark.parametrize("name", ["BALSAM", "DeltaTopic"])
def test_modalities_share_the_topics_and_cells_may_lack_one(name, mdata, counts, tmp_path):
    model_class = getattr(dt, name)
    model_class.setup_mudata(mdata, batch_key="run")
    small.train(model_class(mdata, 3), max_epochs=25).save(tmp_path, save_anndata=True)
    model = model_class.load(tmp_path, accelerator="cpu")
    model.annotate()
    labels, topics = counts.obs["label"], model.adata.obs["topic"].loc[counts.obs_names]
    assert model.modalities == ["rna", "protein"]
    assert normalized_mutual_info_score(labels, topics) > 0.9
    loadings = model.adata["protein"].varm["loadings_beta"]
    assert (
        loadings.idxmax(axis=1).tolist() == topics.groupby(labels, observed=True).first().repeat(2).tolist()
    )
    assert set(model.get_gene_table(modality="protein")["gene"]) == set(loadings.index)
    assert model.adata["protein"].obs["topic"].equals(topics[:49:-1])
    predicted = model.get_normalized_expression(counts[:50], modality="protein")
    assert (predicted.to_numpy().argmax(1) // 2 == labels[:50].to_numpy(int)).mean() > 0.9
    assert "topic_1" in model.write_report(tmp_path / "report.html", groupby="label").read_text("utf-8")
    query = mdata["protein"].copy()
    query.obs["run"] = 7
    mapped = small.train(model_class.load_query_data(query, model), max_epochs=1)
    assert (mapped.get_proportions().idxmax(axis=1) == topics[query.obs_names]).mean() > 0.9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda protein: setattr(protein, "X", 0 * protein.X), "modality 'protein' has no counts"),
        (lambda protein: setattr(protein, "X", protein.X / 7.3), "modality 'protein'.* normalised"),
        (lambda protein: setattr(protein, "obs_names", protein.obs_names + "x"), "no cell in common"),
    ],
)
def test_an_unfit_modality_is_refused_by_name(mdata, change, message):
    change(mdata["protein"])
    with pytest.raises(ValueError, match=message):
        dt.BALSAM.setup_mudata(MuData(dict(mdata.mod)))
