"""DeltaTopic's getters of RNA velocity, and of what it says about δ."""

from collections.abc import Sequence
from functools import wraps
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray

from .._checks import require_choice
from .._keys import SMOOTH_LAYERS, SPLICED, UNSPLICED, VELOCITY
from ..data import Data, Minibatch
from ..interop import write_velocity
from ..nn import Weights
from ..posterior import (
    FEW_MOLECULES,
    SCALES,
    Dynamics,
    cell_velocity,
    explain_delta,
    steady_state_velocity,
    topic_rates,
    trusted_genes,
)
from ..stats import FEWEST_MOLECULES
from ._sparse_model import SparseTopicModel

_SMALLEST_FREQUENCY = 1e-15


class VelocityModel(SparseTopicModel):
    """A topic model of spliced and unspliced counts."""

    def _dynamics(self) -> Dynamics:
        if (dynamics := self._results().dynamics) is None:
            raise ValueError(
                "This model was saved by release 0.1, whose velocity has no uncertainty. Load it with its "
                "training data and call `finish()`, which works out the velocity and the gene calls anew."
            )
        return dynamics

    def _frequencies(self, layer: str, theta: torch.Tensor, weights: Weights) -> torch.Tensor:
        """Cells x genes, in an average batch. A query's batches take no part in that."""
        frequencies = self.module.frequencies(layer, None, theta, weights)
        if self.reference_sizes_ is not None:
            bias = self.module.decoder_of(layer).layer_bias(layer)
            frequencies *= (bias[: self.reference_sizes_["batches"]].mean(0) - bias.mean(0)).exp()
            frequencies /= frequencies.sum(1, keepdim=True)
        return frequencies.clamp_min_(_SMALLEST_FREQUENCY)

    def _velocity(
        self, theta: torch.Tensor, weights: Weights, scale: str, *, sd: bool = False
    ) -> torch.Tensor:
        if sd or (steady_state := self._results().steady_state) is None:
            return cell_velocity(self._dynamics(), theta, scale, sd=sd)
        spliced, unspliced = (self._frequencies(layer, theta, weights) for layer in (SPLICED, UNSPLICED))
        return steady_state_velocity(spliced, unspliced, steady_state, scale)

    @torch.no_grad()
    def get_velocity(
        self,
        adata: Data | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        scale: Literal["sqrt", "linear", "log"] = "sqrt",
        statistic: Literal["mean", "sd"] = "mean",
        gene_list: Sequence[str] | None = None,
        refine: bool = True,
        return_numpy: bool = False,
    ) -> pd.DataFrame | NDArray[np.float32]:
        """Each cell's short-term change, positive where spliced RNA is rising.

        It is shrunk to zero where the counts say little, and is zero where a gene is off. Batch effects are left
        out. `get_velocity_genes` says which genes can be trusted.

        Parameters
        ----------
        adata, indices, batch_size
            As in `get_latent_representation`.
        scale
            The scale of the change, which never alters its sign. On `"linear"` it is that of the gene's share of
            the cell's spliced RNA in a typical mRNA's lifetime, and a few abundant genes rule it. `"sqrt"` evens
            out the counting noise of all genes, and `"log"` gives the relative change.
        statistic
            `"mean"` for the velocity, or `"sd"` for its uncertainty on the same scale.
        gene_list, refine, return_numpy
            As in `get_normalized_expression`.

        Returns
        -------
        Cells x genes. A cell without counts has none, so its row is zero.

        Examples
        --------
        >>> sure = model.get_velocity().abs() > 2 * model.get_velocity(statistic="sd")
        """
        require_choice("scale", scale, SCALES)
        require_choice("statistic", statistic, ("mean", "sd"))
        self._results()
        places, weights = self.registration.places_of(gene_list), self.module.weights()[0]

        def velocity(cells: Minibatch) -> torch.Tensor:
            theta = self.module.mixtures(cells, weights, refine=refine)
            values = self._velocity(theta, weights, scale, sd=statistic == "sd")
            values *= cells.totals()[:, None] > 0
            return values if gene_list is None else values[:, places]

        values, names = self.map_cells(velocity, adata, indices, batch_size)
        return values if return_numpy else pd.DataFrame(values, names, self.genes[places], copy=False)

    def get_velocity_genes(self) -> pd.DataFrame:
        """What each gene's velocity rests on.

        Returns
        -------
        One row per gene: its `unspliced_molecules` in the training cells, or in a sample of 8,192 of them;
        `support`, the share of its velocity that is left after shrinking; `agreement`, a z-score that is positive
        where its own unspliced counts bear out the direction of all genes; and `trusted`, which needs 20
        molecules, a support of 0.5 and an agreement over −2.
        """
        dynamics = self._dynamics()
        columns = {
            "unspliced_molecules": dynamics.molecules.round().long().numpy(),
            "support": dynamics.support.numpy(),
            "agreement": dynamics.agreement.numpy(),
        }
        return pd.DataFrame(columns | {"trusted": trusted_genes(dynamics)}, self.genes)

    def _molecules(self) -> dict[str, torch.Tensor]:
        """Genes x topics, for each layer: the molecules in the topic's cells."""
        counts = self._results().counts
        return {
            layer: (counts[layer].mean * counts[layer].n_cells).round().long()
            for layer in (SPLICED, UNSPLICED)
        }

    def _rankable_loadings(self, component: str | None, modality: str | None) -> pd.DataFrame:
        loadings = super()._rankable_loadings(component, modality)
        if component != "delta" or self._results().dynamics is None:
            return loadings
        scarcer = torch.minimum(*self._molecules().values()).float()
        return loadings.where(self._table(scarcer, modality) >= FEWEST_MOLECULES, 0)

    @wraps(SparseTopicModel.get_gene_table, assigned=())
    def get_gene_table(self, component: str | None = None, fdr: float = 0.05, **options: Any) -> pd.DataFrame:
        """The genes that each topic changes, with the false discovery rate held over the whole table.

        Parameters
        ----------
        component
            `"rho"` for marker genes, or `"delta"` for genes with more or less spliced RNA than their unspliced RNA
            predicts.
        fdr, direction, min_effect, sample_key, modality
            As in :meth:`BALSAM.get_gene_table`.

        Returns
        -------
        BALSAM's table. That of δ has these columns too, and lists a topic's calls on few molecules last.

        - `spliced_molecules`, `unspliced_molecules`: the gene's, in the topic's cells.
        - `rate`, `rate_sd`: the relative change of its spliced RNA there, in a typical mRNA's lifetime.
        - `kind`: `"switching on"` or `"switching off"` if that change bears δ out; `"intronic share"` if it can't
          explain half of δ; `"few molecules"` with under 20 in a layer; and otherwise `"unclear"`.

        Examples
        --------
        >>> model.get_gene_table("delta").query("kind == 'switching on'")
        """
        table, results = super().get_gene_table(component, fdr, **options), self._results()
        if component != "delta" or results.dynamics is None:
            return table
        genes, columns = self.genes.get_indexer(table["gene"]), self.module.columns.cpu().numpy()
        topics = pd.Index(self.topics)[columns].get_indexer(table["topic"])
        molecules = {
            f"{layer}_molecules": sums.numpy()[genes, topics] for layer, sums in self._molecules().items()
        }
        rate, sd = (values[genes, topics] for values in topic_rates(results.dynamics))
        kind = explain_delta(table["effect"].to_numpy(), rate, sd, np.minimum(*molecules.values()))
        table = table.assign(**molecules, rate=rate, rate_sd=sd, kind=kind)
        return table.iloc[np.lexsort((kind == FEW_MOLECULES, columns[topics]))].reset_index(drop=True)

    @torch.no_grad()
    def annotate_velocity(
        self, adata: Data | None = None, *, key: str = VELOCITY, refine: bool = True
    ) -> None:
        """Do `annotate`, and write all that scVelo's stream plot and CellRank's `VelocityKernel` need.

        With the default `key`, it writes the following, and drops what scVelo derived from an earlier velocity of
        that name. It warns if the data shows no direction.

        - `layers["velocity"]`: `get_velocity()`. `var["velocity_genes"]`: the genes that can be trusted.
        - `layers["Ms"]`, `layers["Mu"]`, if absent: the square roots of the expected frequencies.
        - `uns["neighbors"]`, `obsp["distances"]`, `obsp["connectivities"]`, if absent: neighbours by topics.
        - `uns["velocity_graph"]`, `uns["velocity_graph_neg"]`, `uns["velocity_params"]` and
          `obs["velocity_self_transition"]`: scVelo's graph, if scVelo is installed.

        Parameters
        ----------
        key
            scVelo's and CellRank's `vkey`. Choose another to keep scVelo's own velocity beside this one.
        adata, refine
            As in `get_latent_representation`.
        """
        if key in (*self.count_layers, *SMOOTH_LAYERS, *SMOOTH_LAYERS.values()):
            raise ValueError(f"`key={key!r}` would overwrite a layer of expression. Choose another name.")
        data, weights = self.data(adata), self.module.weights()[0]
        if (rna := self.registration.part(data, self.modalities[0])) is None:
            raise ValueError(f"The data has no modality {self.modalities[0]!r} to hold the velocity.")
        self.annotate(adata, refine=refine)

        def layers(cells: Minibatch) -> torch.Tensor:
            theta = self.module.mixtures(cells, weights, refine=refine)
            velocity = self._velocity(theta, weights, "sqrt").mul_(cells.totals()[:, None] > 0)
            smooth = (self._frequencies(layer, theta, weights).sqrt_() for layer in SMOOTH_LAYERS)
            return torch.stack([velocity, *smooth], 1)

        values = self.map_cells(layers, adata, None if rna is data else rna.obs_names)[0].swapaxes(0, 1)
        named = dict(zip((key, *SMOOTH_LAYERS.values()), map(np.ascontiguousarray, values), strict=True))
        dynamics = self._results().dynamics
        trusted = np.ones(len(self.genes), bool) if dynamics is None else trusted_genes(dynamics)
        write_velocity(rna, key, named, trusted, self.registration.places_in(rna))
