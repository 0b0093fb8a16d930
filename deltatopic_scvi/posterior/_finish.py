"""The last step of training."""

import numpy as np
import torch

from .._keys import SPLICED, UNSPLICED
from .._pooling import pool
from ..data import Cells, Rows
from ..module import TopicModule, set_anchors
from ..nn import NoisyDecoder, PanelDecoder, SparseDecoder
from ._calls import call_genes
from ._noise_fit import settle_noise
from ._panel_calls import call_proteins
from ._results import Results
from ._topic_counts import count_by_topic
from ._velocity import fit_dynamics

_SAMPLE_CELLS = 4096
_MOST_CELLS = 65_536
"""For the gene calls. With more, the spike's width decides what is called, not the noise."""


def finish(module: TopicModule, cells: Cells, train_rows: Rows) -> Results:
    """Work out each modality's results from the counts. This settles the module's dispersions, if it has any."""
    sample = cells.read(cells.sample(train_rows, _SAMPLE_CELLS, np.random.default_rng(0)))
    module.encoder.relate_layers(sample.to(module.device))
    set_anchors(module, sample)
    results, rows = Results(), cells.sample(cells.rows(), _MOST_CELLS, np.random.default_rng(0))
    extent, results.counts = count_by_topic(module, cells, rows)
    for modality, decoder in module.decoders.items():
        sums = sum(
            pool(sample.counts[layer].to_scipy(), np.ones((len(sample), 1))) for layer in decoder.layers
        )
        results.expression[modality] = torch.tensor(np.ravel(sums) / len(sample), dtype=torch.float32)
        if isinstance(decoder, PanelDecoder) and decoder.is_deep(sample.counts[decoder.layers[0]]):
            results.calls[modality] = call_proteins(
                module, decoder, cells, rows, extent.reach.to(module.device)
            )
        elif isinstance(decoder, SparseDecoder):
            results.calls[modality] = call_genes(module, decoder, cells, rows, extent, results.counts)
        elif isinstance(decoder, NoisyDecoder):
            results.noise[modality] = settle_noise(module, decoder, cells, train_rows)
        if {SPLICED, UNSPLICED} <= set(decoder.layers):
            results.dynamics = fit_dynamics(module, cells)
    return results
