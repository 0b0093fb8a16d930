import numpy as np
import pytest
import torch
from scvi.hub import HubMetadata, HubModel

from tests.ecosystem.models import simulated, trained

pytest.importorskip("huggingface_hub")


def test_round_trip_with_its_card_and_no_full_unpickling(model, name, tmp_path, monkeypatch):
    load = torch.load

    def restricted_load(*args, **kwargs):
        assert kwargs["weights_only"]
        return load(*args, **kwargs)

    monkeypatch.setattr(torch, "load", restricted_load)
    model.save_for_hub(tmp_path, description="Simulated {cells}.", license_info="mit", save_anndata=True)
    shared = HubModel(str(tmp_path))
    assert type(shared.model) is type(model)
    np.testing.assert_array_equal(shared.model.get_latent_representation(), model.get_latent_representation())
    card = shared.model_card
    assert card.data.license == "mit"
    assert f"model_cls_name:{name}" in card.data.tags
    assert "Simulated {cells}." in card.text
    assert '"batch_key": "batch"' in card.text


def test_the_cards_example_runs_without_the_data(model, tmp_path):
    shared = model.save_for_hub(tmp_path)
    assert not (tmp_path / "adata.h5ad").exists()
    example = shared.model_card.text.split("```python")[1].split("```")[0]
    names = {"adata": simulated()}
    exec(example.replace('"path/to/folder"', repr(str(tmp_path))), names)
    shared.load_model(adata=simulated())
    np.testing.assert_array_equal(names["proportions"], shared.model.get_latent_representation())


def test_scvi_reads_the_same_metadata_from_our_file(model, tmp_path):
    ours = model.save_for_hub(tmp_path).metadata
    assert ours == HubMetadata.from_dir(tmp_path, ours.anndata_version, model_parent_module="deltatopic_scvi")


def test_a_readme_is_not_replaced_unasked(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(ValueError, match="already exists"):
        trained("BALSAM").save_for_hub(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
