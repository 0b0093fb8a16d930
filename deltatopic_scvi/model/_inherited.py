"""Methods of scvi's base class that don't apply here, or that fail as some release has them."""

from typing import Any

import rich.pretty  # noqa: F401  (scvi's `view_*` methods use it without importing it)
from anndata import AnnData

from ._trainable import TrainableModel


class MendedModel(TrainableModel):
    """Every inherited method works, with or without data, or says that it doesn't apply."""

    @classmethod
    def setup_annbatch(cls, *_args: Any, **_kwargs: Any) -> None:
        """Doesn't apply: these models stream sparse layers themselves."""
        raise NotImplementedError(
            f"`setup_annbatch` doesn't apply to {cls.__name__}. To train from disk, pass "
            "`dt.io.read_counts(path, backed=True)` to `setup_anndata`."
        )

    def differential_abundance(self, *_args: Any, **_kwargs: Any) -> None:
        """Doesn't apply: compare the samples' topic proportions."""
        raise NotImplementedError(
            f"`differential_abundance` doesn't apply to {type(self).__name__}. "
            "`dt.tl.topics_by_group` gives each sample's topic proportions, to compare between conditions."
        )

    def view_anndata_setup(self, adata: AnnData | None = None, hide_state_registries: bool = False) -> None:
        """Print how the data was registered. Any other `adata` is read in the same way."""
        self.view_registry(hide_state_registries)

    def view_registry(self, hide_state_registries: bool = False) -> None:
        """Print how the data was registered; without data, only the arguments."""
        if self.adata_manager is None:
            self.view_setup_method_args()
        else:
            self.adata_manager.view_registry(hide_state_registries)

    def update_setup_method_args(self, setup_method_args: dict[str, Any]) -> None:
        """Change the recorded arguments of `setup_anndata`, say after a layer was renamed."""
        self.registry_["setup_args"].update(setup_method_args)

    def deregister_manager(self, adata: AnnData | None = None) -> None:
        """Forget the registration of `adata`, or of all data but the model's own."""
        if self.adata_manager is not None:
            super().deregister_manager(adata)
