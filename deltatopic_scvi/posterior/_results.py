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
    on_rate: torch.Tensor | None = None
    """The mean without pseudocounts, where `effect` has any."""

    @property
    def plain_effect(self) -> torch.Tensor:
        """What a topic adds to the log rate."""
        return self.effect if self.on_rate is None else self.on_rate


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
class Dynamics:
    """RNA velocity in cell states, between which any cell is placed by its topics."""

    centres: torch.Tensor
    """States x topics."""
    sizes: torch.Tensor
    """Each state's number of cells."""
    spliced: torch.Tensor
    """States x genes, as are the next two: the spliced frequency."""
    velocity: torch.Tensor
    """Its change in a typical mRNA's lifetime."""
    sd: torch.Tensor
    molecules: torch.Tensor
    """For each gene, as are the next two: the unspliced molecules in all states."""
    support: torch.Tensor
    """The share of its velocity that the evidence lets it keep."""
    agreement: torch.Tensor
    """A z-score of how its own unspliced counts bear that velocity out."""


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
    dynamics: Dynamics | None = None
    steady_state: torch.Tensor | None = None
    """What format 1 has in place of `dynamics`: each gene's ratio of unspliced to spliced RNA at rest."""

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> "Results":
        """The inverse of `dataclasses.asdict`."""
        calls = {
            modality: {name: GeneCalls(**fields) for name, fields in components.items()}
            for modality, components in plain["calls"].items()
        }
        noise = {modality: NoiseEstimates(**fields) for modality, fields in plain["noise"].items()}
        counts = {layer: TopicCounts(**fields) for layer, fields in plain.get("counts", {}).items()}
        dynamics = Dynamics(**plain["dynamics"]) if plain.get("dynamics") else None
        return replace(cls(**plain), calls=calls, noise=noise, counts=counts, dynamics=dynamics)
