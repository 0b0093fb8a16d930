"""What finishing a fit gives. Tensors lie on the CPU, and their topics are those that the module holds."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch


@dataclass
class GeneCalls:
    """The posterior of one component's loadings, as features x topics. A field added later needs a default."""

    effect: torch.Tensor
    """The mean, counting a loading as zero when it is off."""
    sd: torch.Tensor
    pip: torch.Tensor
    """The probability that a loading is on."""


@dataclass
class TopicCounts:
    """One layer's raw counts in the cells that have at least half of a topic's full weight."""

    mean: torch.Tensor
    """Features x topics: the mean count."""
    detected: torch.Tensor
    """Features x topics: the share of the cells with any."""
    n_cells: torch.Tensor
    """For each topic, how many cells these rest on."""


@dataclass
class NoiseEstimates:
    """What a Gamma-Poisson fit says about each gene."""

    variance_components: torch.Tensor
    """Genes x 3: from topics, noise and sampling."""
    log_dispersions: torch.Tensor | None = None
    """Genes x topics, shrunken with or without `shrinkage`, for tests."""
    contrast_variance: torch.Tensor | None = None


@dataclass
class Results:
    """All that the getters need of the training counts, which is saved with the model."""

    calls: dict[str, dict[str, GeneCalls]] = field(default_factory=dict)
    """By modality and component."""
    noise: dict[str, NoiseEstimates] = field(default_factory=dict)
    """By modality."""
    expression: dict[str, torch.Tensor] = field(default_factory=dict)
    """By modality: each feature's mean count over all layers, in a sample of the training cells."""
    counts: dict[str, TopicCounts] = field(default_factory=dict)
    """By layer."""
    steady_state: torch.Tensor | None = None
    """Each gene's ratio of unspliced to spliced RNA at rest."""

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> "Results":
        """The inverse of `dataclasses.asdict`."""
        calls = {
            modality: {name: GeneCalls(**fields) for name, fields in components.items()}
            for modality, components in plain["calls"].items()
        }
        noise = {modality: NoiseEstimates(**fields) for modality, fields in plain["noise"].items()}
        counts = {layer: TopicCounts(**fields) for layer, fields in plain.get("counts", {}).items()}
        return replace(cls(**plain), calls=calls, noise=noise, counts=counts)
