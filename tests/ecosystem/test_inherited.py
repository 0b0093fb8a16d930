"""Every public member of scvi's base class works, or says that it doesn't apply."""

import inspect

import numpy as np
import pytest
from scvi.model.base import BaseModelClass

from tests.ecosystem.models import N_GENES, simulated

PUBLIC = [member for member in dir(BaseModelClass) if not member.startswith("_")]
DOES_NOT_APPLY = {"convert_legacy_save", "differential_abundance", "setup_annbatch"}
NEED_DATA = {"data_registry", "get_from_registry", "register_manager", "train", "transfer_fields"}


def calls(model, folder):
    """For each method, a call that is true if it worked. One that scvi adds fails until it is listed."""
    adata, cls = simulated() if model.adata is None else model.adata, type(model)
    arguments = model.registry["setup_args"]

    def is_spliced(matrix):
        return (matrix != adata.layers["spliced"]).nnz == 0

    return {
        "data_registry": lambda: is_spliced(model.data_registry("X")),
        "deregister_manager": lambda: model.deregister_manager() is None and model.get_elbo(adata) < 0,
        "get_anndata_manager": lambda: model.get_anndata_manager(adata) is model.adata_manager,
        "get_from_registry": lambda: is_spliced(model.get_from_registry(adata, "X")),
        "get_normalized_expression": lambda: np.allclose(
            model.get_normalized_expression(adata).sum(axis=1), 1
        ),
        "get_setup_arg": lambda: model.get_setup_arg("batch_key") == "batch",
        "get_state_registry": lambda: len(model.get_state_registry("batch").categorical_mapping) == 2,
        "get_var_names": lambda: list(model.get_var_names()) == list(adata.var_names),
        "load": lambda: repr(cls.load(folder)) == repr(model),
        "load_registry": lambda: cls.load_registry(folder)["setup_args"] == arguments,
        "register_manager": lambda: cls.register_manager(model.transfer_fields(simulated())) is None,
        "save": lambda: model.save(folder / "again") is None and cls.load(folder / "again").is_trained,
        "setup_anndata": lambda: cls.setup_anndata(adata, **arguments) is None and cls(adata).adata is adata,
        "to_device": lambda: model.to_device("meta") is None and model.device.type == "meta",
        "train": lambda: model.train(1, enable_progress_bar=False) is None and "16 epochs" in repr(model),
        "transfer_fields": lambda: model.transfer_fields(simulated()).summary_stats.n_vars == N_GENES,
        "update_setup_method_args": lambda: (
            model.update_setup_method_args({"batch_key": "x"}) is None and arguments["batch_key"] == "x"
        ),
        "view_anndata_setup": model.view_anndata_setup,
        "view_registry": model.view_registry,
        "view_setup_args": lambda: cls.view_setup_args(folder),
        "view_setup_method_args": model.view_setup_method_args,
    }


@pytest.mark.parametrize("with_data", [True, False], ids=["with data", "without data"])
def test_every_inherited_member(model, with_data, tmp_path, capsys, subtests):
    model.save(tmp_path)
    adata = simulated()
    for member in PUBLIC:
        with subtests.test(member):
            loaded = type(model).load(tmp_path, adata.copy() if with_data else None)
            if isinstance(inspect.getattr_static(BaseModelClass, member), property):
                optional = not with_data and member in ("adata", "adata_manager")
                assert optional or getattr(loaded, member) is not None
            elif member in DOES_NOT_APPLY:
                with pytest.raises(NotImplementedError, match=f"doesn't apply to {type(model).__name__}"):
                    getattr(loaded, member)()
            elif member in NEED_DATA and not with_data:
                with pytest.raises((ValueError, AssertionError), match=r"AnnData|without its data"):
                    calls(loaded, tmp_path)[member]()
            elif member.startswith("view_"):
                calls(loaded, tmp_path)[member]()
                assert "'batch_key': 'batch'" in capsys.readouterr().out
            else:
                assert calls(loaded, tmp_path)[member]()


def test_data_can_be_attached_later(model, tmp_path):
    model.save(tmp_path)
    loaded = type(model).load(tmp_path)
    for data in (simulated()[:50, ::-1].copy(), simulated()[:20].copy()):
        loaded.adata = data
        expected = model.get_latent_representation(indices=range(data.n_obs))
        np.testing.assert_allclose(loaded.get_latent_representation(), expected, atol=1e-3)


def test_repr(model, name, capsys):
    assert repr(model) == f"{name}: 3 topics, 60 genes, 2 batches; trained for 15 epochs"
    assert not capsys.readouterr().out
