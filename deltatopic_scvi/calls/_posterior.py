"""From the evidence on each gene to inclusion probabilities, effects and q-values."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import softplus

from ..data import Cells
from ..kernels import Summary, gibbs
from ..module import SparseTopicModule
from ._evidence import Evidence, joint_evidence, layer_evidence, widened, with_free_surplus
from ._pseudobulk import pool_cells

# A loading counts as zero within about this much, plus a share of the gene's typical loading: proportions
# are estimates, so a little of a gene's large effects leaks into the other topics.
_SPIKE_SD, _LEAK = 0.04, 0.05
_SWEEPS = 100
_PILOT_GENES, _PILOT_ROUNDS, _PILOT_SWEEPS = 512, 5, 20
_FLOATS_A_CHUNK = 2**21
_MAX_PRIOR_LOGIT = 2.0


@torch.no_grad()
def calibrate(module: SparseTopicModule, cells: Cells) -> dict[str, torch.Tensor]:
    """Genes x topics tensors on the CPU, named `<component>_effect`, `_sd` and `_pip`."""
    posterior = _Posterior(module, cells)
    posterior.fit_prior()
    parts = [
        posterior.infer(genes, posterior.evidence(genes), _SWEEPS)
        for genes in torch.arange(module.n_genes).split(posterior.genes_a_chunk)
    ]
    return {
        f"{name}_{field}": torch.cat([getattr(part, field)[:, i] for part in parts])
        for i, name in enumerate(module.components())
        for field in ("effect", "sd", "pip")
    }


class _Posterior:
    """Its tensors are genes x components x topics, or the part of that shape over which they vary."""

    def __init__(self, module: SparseTopicModule, cells: Cells) -> None:
        loadings = list(module.loadings.values())
        self._module, self._weights = module, module.weights()[0]
        self._pools = pool_cells(module, cells, self._weights)
        self._slab_variance = loadings[0].slab_variance
        self._trained = torch.stack([part(sample=False)[0] for part in loadings], 1).cpu()
        self._prior_logit = (
            torch.stack([part.prior_logit for part in loadings], 1).cpu().clamp_max(_MAX_PRIOR_LOGIT)
        )
        # Surplus topics have no loadings, and would outvote the others on what is typical of a gene.
        self._in_use = torch.stack([pools.leading_topics() for pools in self._pools.values()]).any(0).cpu()
        spike_variance = _SPIKE_SD**2 + _LEAK**2 * self._trained[:, :, self._in_use].square().mean(2)
        self._spike_variance = spike_variance.clamp_max(self._slab_variance / 16)
        depth = torch.stack([pools.observed.sum(0) for pools in self._pools.values()]).amin(0).cpu()
        self._pilot = depth.argsort(descending=True, stable=True)[:_PILOT_GENES]
        # Frequencies don't change when all of a topic's loadings move together, so training leaves that loose.
        # The median is safe. Fitting it to the counts is not, since surplus topics are nearly collinear.
        self._zero = self._trained[self._pilot].median(0).values
        self._prior_fall = torch.zeros(len(loadings), 1)
        self.genes_a_chunk = 64 * max(_FLOATS_A_CHUNK // self._zero.numel() ** 2 // 64, 1)

    def evidence(self, genes: torch.Tensor) -> Evidence:
        module, names = self._module, self._module.components()
        layers = []
        for layer in module.layers:
            weights = self._weights[layer]
            evidence = layer_evidence(self._pools[layer], genes, weights, self._slab_variance)
            layers.append(with_free_surplus(evidence, weights[genes], self._in_use.to(weights.device)))
        uses = [[names.index(name) for name in module.design[layer]] for layer in module.layers]
        joint = joint_evidence(layers, uses, len(names), shared_bias=len(module.bias) < len(layers))
        return Evidence(joint.precision.cpu(), joint.linear.cpu())

    def infer(self, genes: torch.Tensor, evidence: Evidence, n_sweeps: int) -> Summary:
        trained = self._trained[genes] - self._zero
        # All topics but one being on, against a moved bias, fits as well as that one being on, and a chain
        # that starts there stays there.
        start = trained - trained[:, :, self._in_use].median(2, keepdim=True).values * self._in_use
        # The first component must be free to carry a layer's whole effect, however training split it.
        reach = torch.cat([start.cumsum(1).abs().amax(1, keepdim=True), start[:, 1:]], 1)
        return gibbs(
            evidence.precision,
            evidence.linear - evidence.precision @ self._zero.flatten(),
            start,
            self._prior_logit[genes] + self._prior_fall,
            widened(self._slab_variance, reach),
            self._spike_variance[genes],
            n_sweeps,
        )

    def fit_prior(self) -> None:
        """Learn from the best-measured genes how rare effects are."""
        evidence = self.evidence(self._pilot)
        for _ in range(_PILOT_ROUNDS):
            pip = self.infer(self._pilot, evidence, _PILOT_SWEEPS).pip
            self._prior_fall = _best_fall(pip.logit(1e-7) - self._prior_fall, self._prior_logit[self._pilot])


def _best_fall(posterior_logit: torch.Tensor, prior_logit: torch.Tensor) -> torch.Tensor:
    """For each component, the fall in the prior log odds that maximises the marginal likelihood.

    They never rise: on real tissue, misfit of the model would pass for dense effects.
    """
    falls = torch.linspace(0, -8, 33)
    fits = [(softplus(posterior_logit + fall) - softplus(prior_logit + fall)).sum((0, 2)) for fall in falls]
    return falls[torch.stack(fits).argmax(0)][:, None]


def q_values(pip: NDArray[np.float32]) -> NDArray[np.float64]:
    """For each entry, the expected share of zeros among all entries at least as probable."""
    errors, places, n_tied = np.unique(1 - pip.astype(float), return_inverse=True, return_counts=True)
    return (np.cumsum(errors * n_tied) / np.cumsum(n_tied))[places].reshape(pip.shape)
