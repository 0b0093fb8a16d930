"""The parts that a module is made of: the encoder, the prior on proportions, and a decoder per likelihood."""

from ._decoder import Decoder, Estimates, Pace, Weights
from ._encoder import Branch, Encoder
from ._noisy_decoder import NoisyDecoder
from ._panel_decoder import MOST_PANEL_FEATURES, PANEL, PanelDecoder
from ._proportion_priors import (
    DEFAULT_PROPORTION_PRIOR,
    FULL_ACTIVITY,
    PROPORTION_PRIORS,
    NormalPrior,
    ProportionPrior,
    SparsePrior,
    activity_logits,
    proportion_prior,
)
from ._sparse_decoder import SparseDecoder
from ._spec import DEFAULT_INCLUSION_PRIOR, MAX_TOPICS, Modality, Spec
from ._spike_slab import SpikeSlab
from ._typed_dict import TypedModuleDict

DECODERS: dict[str, type[Decoder]] = {
    "dirichlet-multinomial": SparseDecoder,
    "gamma-poisson": NoisyDecoder,
    PANEL: PanelDecoder,
}
"""By `Modality.likelihood`."""

__all__ = [
    "DECODERS",
    "DEFAULT_INCLUSION_PRIOR",
    "DEFAULT_PROPORTION_PRIOR",
    "FULL_ACTIVITY",
    "MAX_TOPICS",
    "MOST_PANEL_FEATURES",
    "PANEL",
    "PROPORTION_PRIORS",
    "Branch",
    "Decoder",
    "Encoder",
    "Estimates",
    "Modality",
    "NoisyDecoder",
    "NormalPrior",
    "Pace",
    "ProportionPrior",
    "SparseDecoder",
    "SparsePrior",
    "Spec",
    "SpikeSlab",
    "TypedModuleDict",
    "Weights",
    "activity_logits",
    "proportion_prior",
]
