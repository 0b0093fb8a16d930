"""From the evidence on each gene to inclusion probabilities, effects and q-values."""

import torch
from torch.nn.functional import softplus

from ..data import Cells
from ..kernels import Summary, gibbs
from ..module import TopicModule
from ..nn import SparseDecoder
from ._evidence import Evidence, joint_evidence, layer_evidence, widened, with_free_surplus
from ._pseudobulk import pool_cells
from ._results import GeneCalls

# A loading counts as zero within about this much, plus a share of the gene's typical loading: proportions
# are estimates, so a little of a gene's large effects leaks into the other topics.
_SPIKE_SD, _LEAK = 0.04, 0.05
_SWEEPS = 100
_PILOT_GENES, _PILOT_ROUNDS, _PILOT_SWEEPS = 512, 5, 20
_FLOATS_A_CHUNK = 2**21
_MAX_PRIOR_LOGIT = 2.0


@torch.no_grad()
def call_genes(module: TopicModule, decoder: SparseDecoder, cells: Cells) -> dict[str, GeneCalls]:
    """The calls on each component of one modality, whose design says which of them sum into each layer."""
    posterior = _Posterior(module, decoder, cells)
    posterior.fit_prior()
    parts = [
        posterior.infer(genes, posterior.evidence(genes), _SWEEPS)
        for genes in torch.arange(decoder.n_features).split(posterior.genes_a_chunk)
    ]
    pip, effect, sd = (torch.cat(field) for field in zip(*parts, strict=True))
    return {
        name: GeneCalls(effect=effect[:, i].clone(), sd=sd[:, i].clone(), pip=pip[:, i].clone())
        for i, name in enumerate(decoder.modality.components)
    }


class _Posterior:
    """Its tensors are genes x components x topics, or the part of that shape over which they vary."""

    def __init__(self, module: TopicModule, decoder: SparseDecoder, cells: Cells) -> None:
        loadings = list(decoder.loadings.values())
        self._modality, self._weights = decoder.modality, module.weights()[0]
        self._pools = pool_cells(module, decoder, cells, self._weights)
        self._slab_variance = loadings[0].slab_variance
        self._trained = torch.stack([part()[0] for part in loadings], 1).cpu()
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
        self._prior_shift = torch.zeros(len(loadings), 1)
        self.genes_a_chunk = 64 * max(_FLOATS_A_CHUNK // self._zero.numel() ** 2 // 64, 1)

    def evidence(self, genes: torch.Tensor) -> Evidence:
        design, names = self._modality.design, self._modality.components
        layers = []
        for layer in design:
            weights = self._weights[layer]
            evidence = layer_evidence(self._pools[layer], genes, weights, self._slab_variance)
            layers.append(with_free_surplus(evidence, weights[genes], self._in_use.to(weights.device)))
        uses = [[names.index(name) for name in design[layer]] for layer in design]
        joint = joint_evidence(layers, uses, len(names), shared_bias=self._modality.shared_bias)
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
            self._prior_logit[genes] + self._prior_shift,
            widened(self._slab_variance, reach),
            self._spike_variance[genes],
            n_sweeps,
        )

    def fit_prior(self) -> None:
        """Learn from the best-measured genes how rare effects are."""
        evidence = self.evidence(self._pilot)
        for _ in range(_PILOT_ROUNDS):
            pip = self.infer(self._pilot, evidence, _PILOT_SWEEPS).pip
            self._prior_shift = _best_fall(
                pip.logit(1e-7) - self._prior_shift, self._prior_logit[self._pilot]
            )


def _best_fall(posterior_logit: torch.Tensor, prior_logit: torch.Tensor) -> torch.Tensor:
    """For each component, the fall in the prior log odds that maximises the marginal likelihood.

    They never rise: on real tissue, misfit of the model would pass for dense effects.
    """
    falls = torch.linspace(0, -8, 33)
    fits = [(softplus(posterior_logit + fall) - softplus(prior_logit + fall)).sum((0, 2)) for fall in falls]
    return falls[torch.stack(fits).argmax(0)][:, None]
