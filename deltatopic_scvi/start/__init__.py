"""Where training begins: how many topics the data holds, which are cell types and which programs, and their weights."""

from ._clusters import k_means, means
from ._given import start_from_proportions
from ._settle import reach, settle_topics
from ._start import start_from_data

__all__ = ["k_means", "means", "reach", "settle_topics", "start_from_data", "start_from_proportions"]
