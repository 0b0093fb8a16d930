"""The last step of training."""

import numpy as np
import torch

from .._keys import SPLICED, UNSPLICED
from ..data import Cells, Minibatch, Rows
from ..kernels import sum_by_gene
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
        results.expression[modality] = _mean_counts(sample, decoder.layers)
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


def _mean_counts(cells: Minibatch, layers: tuple[str, ...]) -> torch.Tensor:
    ones, parts = torch.ones(len(cells), 1, dtype=torch.float32), [cells.counts[layer] for layer in layers]
    return torch.cat([sum_by_gene(counts, counts.values, ones) for counts in parts], 1).sum(1) / len(cells)
