"""From the evidence on each gene to inclusion probabilities, effects and q-values."""

import numpy as np
import torch
from numpy.typing import NDArray

from ..data import Cells
from ..kernels import Summary, gibbs
from ..module import SparseTopicModule
from ._evidence import Evidence, joint_evidence, layer_evidence
from ._pseudobulk import pool_cells

C = dict(s0=0.05, k=0.1, sweeps=100, pilot=5)
_PILOT_GENES = 512
_FLOATS_A_CHUNK = 2**22
_MAX_PRIOR_LOGIT = 2.0


@torch.no_grad()
def calibrate(module: SparseTopicModule, cells: Cells) -> dict[str, dict[str, torch.Tensor]]:
    """For each component, the genes x topics `effect`, `sd` and `pip`, on the CPU."""
    names, weights = module.components(), module.weights()[0]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        pools = pool_cells(module, cells, weights)
    slab_variance = module.loadings[names[0]].slab_variance
    uses = [[names.index(name) for name in module.design[layer]] for layer in module.layers]
    trained = torch.stack([module.loadings[name](sample=False)[0] for name in names], 1).cpu()
    prior_logit = (
        torch.stack([module.loadings[name].prior_logit for name in names], 1)
        .cpu()
        .clamp_max(_MAX_PRIOR_LOGIT)
    )
    spike_variance = (C["s0"] ** 2 + C["k"] ** 2 * trained.square().mean(2)).clamp_max(slab_variance / 16)

    def evidence(genes: torch.Tensor) -> Evidence:
        layers = [
            layer_evidence(pools[layer], genes, weights[layer], slab_variance) for layer in module.layers
        ]
        joint = joint_evidence(layers, uses, len(names), shared_bias=len(module.bias) < len(layers))
        return Evidence(joint.precision.cpu(), joint.linear.cpu())

    def infer(
        genes: torch.Tensor, found: Evidence, centres: torch.Tensor, rarity: torch.Tensor, n_sweeps: int
    ) -> Summary:
        linear = found.linear - found.precision @ centres.flatten()
        return gibbs(
            found.precision,
            linear,
            prior_logit[genes] + rarity,
            spike_variance[genes],
            slab_variance,
            n_sweeps,
        )

    # The best-measured genes tell where each topic's zero lies, and whether effects are rarer than the prior says.
    pilot = (
        torch.stack([pool.observed.sum(1) for pool in pools.values()])
        .amin(0)
        .argsort(descending=True, stable=True)[:_PILOT_GENES]
        .cpu()
    )
    found, centres, rarity = evidence(pilot), torch.zeros(trained.shape[1:]), torch.zeros(len(names), 1)
    centres = trained[pilot].median(0).values
    for _ in range(C["pilot"]):
        summary = infer(pilot, found, centres, rarity, 20)
        centres = centres + _offset_of_zero(summary, found, spike_variance[pilot])
        rarity = _rarity(summary.pip, prior_logit[pilot], rarity)
    C["dbg"] = centres.abs().mean(1), rarity.flatten()
    chunks = torch.arange(module.n_genes).split(max(_FLOATS_A_CHUNK // trained[0].numel() ** 2, 64))
    parts = [infer(genes, evidence(genes), centres, rarity, C["sweeps"]) for genes in chunks]
    effect, sd, pip = (
        torch.cat([getattr(part, field) for part in parts]) for field in ("effect", "sd", "pip")
    )
    return {
        name: {"effect": effect[:, i].clone(), "sd": sd[:, i].clone(), "pip": pip[:, i].clone()}
        for i, name in enumerate(names)
    }


def _offset_of_zero(summary: Summary, evidence: Evidence, spike_variance: torch.Tensor) -> torch.Tensor:
    """How far the loadings that are off lie from zero, in each topic.

    Frequencies don't change when all of a topic's loadings move together, so training leaves that loose.
    """
    precision = evidence.precision.diagonal(dim1=1, dim2=2).reshape(summary.pip.shape).clamp_min(1e-6)
    spike = spike_variance[:, :, None]
    return (summary.spike / spike).sum(0) / (((1 - summary.pip) / (spike + 1 / precision)).sum(0) + 1)


def _rarity(pip: torch.Tensor, prior_logit: torch.Tensor, current: torch.Tensor) -> torch.Tensor:
    """For each component, the fall in the prior log odds that fits best.

    It never rises: on real tissue, misfit of the model would pass for dense effects.
    """
    log_bayes_factor = pip.double().logit(1e-7) - prior_logit - current
    falls = torch.linspace(0, -8, 33)
    softplus = torch.nn.functional.softplus
    fits = torch.stack(
        [
            (softplus(log_bayes_factor + prior_logit + fall) - softplus(prior_logit + fall)).sum((0, 2))
            for fall in falls
        ]
    )
    return falls[fits.argmax(0)][:, None]


def q_values(pip: NDArray[np.float32]) -> NDArray[np.float64]:
    """For each entry, the expected share of zeros among all entries at least as probable."""
    errors, places, n_tied = np.unique(1 - pip.astype(float), return_inverse=True, return_counts=True)
    return (np.cumsum(errors * n_tied) / np.cumsum(n_tied))[places].reshape(pip.shape)
