"""The networks and priors that the modules are made of."""

from ._encoder import Branch, Encoder
from ._named import Named
from ._spike_slab import SpikeSlab

__all__ = ["Branch", "Encoder", "Named", "SpikeSlab"]
