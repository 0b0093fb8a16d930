import numpy as np
import pandas as pd
import pytest
import torch

import deltatopic_scvi as dt

QUICK = {"max_epochs": 12, "accelerator": "cpu", "enable_progress_bar": False}


@pytest.fixture
def data():
    """The query is a third batch, which lacks one of the three topics."""
    adata = dt.datasets.simulate(750, 300, 3, depth=600, n_batches=3, batch_sd=0.6)
    new = adata.obs["batch"] == "batch_2"
    return adata[~new].copy(), adata[new & (adata.obs["label"] != 0)].copy()


def fit(model_class, adata, setup=None, **options):
    model_class.setup_anndata(adata, **({"batch_key": "batch"} if setup is None else setup))
    model = model_class(adata, 3, **options)
    model.train(**QUICK)
    return model


def share_mapped_right(model, reference, query):
    theta = pd.DataFrame(model.get_latent_representation(reference))
    topic_of = theta.groupby(reference.obs["label"].to_numpy(int)).mean().to_numpy().argmax(1)
    found = model.get_latent_representation(query, refine=False).argmax(1)
    return np.mean(found == topic_of[query.obs["label"].to_numpy(int)])


def assert_reference_is_intact(mapped, state):
    for name, tensor in mapped.module.state_dict().items():
        assert torch.equal(tensor[: len(state[name])] if tensor.ndim else tensor, state[name]), name


@pytest.mark.parametrize(
    ("name", "options"), [("DeltaTopic", {}), ("NoisyTopic", {}), ("NoisyTopic", {"membership": "single"})]
)
def test_a_query_maps_and_trains_only_its_own_batch(name, options, data, tmp_path):
    (reference, query), model_class = data, getattr(dt, name)
    model = fit(model_class, reference, **options)
    state = {key: tensor.clone() for key, tensor in model.module.state_dict().items()}
    with pytest.raises(ValueError, match="load_query_data"):
        model.get_latent_representation(query)
    mapped = model_class.load_query_data(query, model, freeze_dropout=True)
    assert share_mapped_right(mapped, reference, query) > 0.94
    mapped.save(tmp_path)
    mapped = model_class.load(tmp_path, query)
    start = mapped.module.decoders["rna"].batch_offsets[2].clone()
    mapped.train(**QUICK)
    assert not torch.equal(mapped.module.decoders["rna"].batch_offsets[2], start)
    assert share_mapped_right(mapped, reference, query) > 0.94
    assert_reference_is_intact(mapped, state)
    assert_reference_is_intact(model, state)
    pd.testing.assert_frame_equal(*(fit._feature_tables("rna").popitem()[1] for fit in (mapped, model)))


def test_offsets_from_a_folder_with_shuffled_and_missing_genes(data, tmp_path):
    reference, query = data
    fit(dt.BALSAM, reference).save(tmp_path)
    kept = np.random.default_rng(0).permutation(300)[:280]
    query = query[:, kept].copy()
    with pytest.warns(UserWarning, match="20 of the model's 300 genes"):
        assert dt.BALSAM.prepare_query_anndata(query, tmp_path) is None
        assert query.n_vars == 280
        mapped = dt.BALSAM.load_query_data(query, tmp_path, inplace_subset_query_vars=True)
    assert query.var_names.tolist() == reference.var_names[np.sort(kept)].tolist()
    bias, offsets = (
        reference.varm["spliced_bias"],
        mapped.module.decoders["rna"].batch_offsets.detach().numpy()[2, 0],
    )
    expressed = kept[bias[kept, 2] > -1]
    assert np.corrcoef(offsets[expressed], (bias[:, 2] - bias[:, :2].mean(1))[expressed])[0, 1] > 0.9
    average = mapped.module.decoders["rna"].batch_offsets.detach().numpy()[:2, 0].mean(0)
    assert np.allclose(np.delete(offsets, kept), np.delete(average, kept))


def test_a_reference_without_batches(data):
    reference, query = data
    reference = reference[reference.obs["batch"] == "batch_0"].copy()
    model = fit(dt.BALSAM, reference, setup={})
    with pytest.warns(UserWarning, match="no batch that is new"):
        dt.BALSAM.load_query_data(query, model)
    query.obs["run"], reference.obs["run"] = 0, "reference"
    mapped = dt.BALSAM.load_query_data(query, model, batch_key="run")
    assert share_mapped_right(mapped, reference, query) > 0.94
    assert model.registry["setup_args"]["batch_key"] is None
    free = dt.BALSAM.load_query_data(query, model, batch_key="run", unfrozen=True)
    free.train(**QUICK)
    assert not free.get_loadings().equals(model.get_loadings())


def test_refusals(data):
    reference, query = data
    dt.BALSAM.setup_anndata(reference)
    with pytest.raises(ValueError, match="isn't trained"):
        dt.BALSAM.load_query_data(query, dt.BALSAM(reference, 3))
    query.obs["label"] = "other"
    model = fit(dt.NoisyTopic, reference, setup={"batch_key": "batch", "labels_key": "label"})
    with pytest.raises(ValueError, match="'other'"):
        dt.NoisyTopic.load_query_data(query, model)
    with pytest.raises(ValueError, match="not BALSAM"):
        dt.BALSAM.load_query_data(query, model)
    with pytest.raises(TypeError, match="'batch'"):
        dt.NoisyTopic.load_query_data(query, model, batch="batch")
