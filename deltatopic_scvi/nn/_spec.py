"""What a model declares. The models differ by this, not by code."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

DEFAULT_INCLUSION_PRIOR = 0.1
MAX_TOPICS = 512
_MAX_MIXED_NOISY_TOPICS = 64
"""The information on mixed topics' dispersions is genes x topics x topics."""


@dataclass(frozen=True, eq=False)
class Modality:
    """One set of features, and how its layers' counts follow from the cells' topics."""

    n_features: int
    design: Mapping[str, tuple[str, ...]]
    """The components that sum into each layer. No two modalities name a layer alike."""
    likelihood: str = "dirichlet-multinomial"
    link: str = "log"
    shared_bias: bool = False
    """Whether the layers share one bias per feature."""

    # Of the Dirichlet-multinomial's spike-and-slab loadings:
    inclusion_prior: float = DEFAULT_INCLUSION_PRIOR
    seeds: torch.Tensor | None = None
    """Features x seeded topics: the first component's inclusion prior in the first columns of the results."""
    slab_variance: float = 1.0

    # Of the Gamma-Poisson:
    dispersion: str | None = None
    shrinkage: bool = True

    @property
    def components(self) -> tuple[str, ...]:
        """The names of the loading matrices."""
        return tuple(dict.fromkeys(name for names in self.design.values() for name in names))


@dataclass(frozen=True, eq=False)
class Spec:
    """The modalities, the main one first, and what they share."""

    modalities: Mapping[str, Modality]
    n_topics: int | None
    """The number of columns in every result, or None for as many as the start finds."""
    batch_conditions: tuple[int, ...] = (-1,)
    """For each batch, the condition that all its cells have and its offsets must not absorb, or -1."""
    n_covariates: int = 0
    n_hidden: int = 128
    membership: str = "mixed"
    """Cells are `"mixed"` from topics, or each has a `"single"` one, or that one is `"given"` by its label."""
    proportion_prior: str = "sparse"

    @property
    def n_batches(self) -> int:
        """The number of batches."""
        return len(self.batch_conditions)

    @property
    def n_features(self) -> dict[str, int]:
        """For each layer of every modality."""
        return {layer: part.n_features for part in self.modalities.values() for layer in part.design}

    @property
    def n_seeded(self) -> int:
        """The number of seeded topics."""
        return max(0 if part.seeds is None else part.seeds.shape[1] for part in self.modalities.values())

    @property
    def adds_programs(self) -> bool:
        """Whether a program comes on top of a cell's type. In the paper's model and in NMF, all topics share it."""
        log_links = all(part.link == "log" for part in self.modalities.values())
        return log_links and self.membership == "mixed" and self.proportion_prior != "normal"

    @property
    def max_topics(self) -> int:
        """The most topics that such a model can hold, whatever `n_topics` is."""
        noisy = any(part.dispersion == "gene-topic" for part in self.modalities.values())
        return _MAX_MIXED_NOISY_TOPICS if noisy and self.membership == "mixed" else MAX_TOPICS
