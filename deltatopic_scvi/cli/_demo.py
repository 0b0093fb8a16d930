"""`demo`: a fit to simulated counts, scored against their truth."""

from argparse import Namespace
from itertools import chain, count
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import normalized_mutual_info_score

from .. import _keys
from ..datasets import simulate
from ..model import DeltaTopic
from ..tl import match_topics
from . import _results
from ._folder import check_folder

_N_CELLS, _N_GENES, _N_TOPICS = 2000, 1000, 8
_FDR = 0.05


def run(options: Namespace) -> None:
    """Simulate, train, write and score."""
    names = chain(["deltatopic-demo"], (f"deltatopic-demo-{number}" for number in count(2)))
    options.out = options.out or next(
        path for path in map(Path, names) if options.overwrite or not path.exists()
    )
    check_folder(options.out, overwrite=options.overwrite)
    print(f"Simulated {_N_CELLS:,} cells x {_N_GENES:,} genes with {_N_TOPICS} topics.")
    print("The first run on a machine also compiles the kernels, which takes a few seconds.", flush=True)
    adata = simulate(_N_CELLS, _N_GENES, _N_TOPICS, seed=options.seed)
    DeltaTopic.setup_anndata(adata)
    model = DeltaTopic(adata, n_topics=_N_TOPICS)
    with _results.folder(adata, options) as stage:
        _results.train(model, stage, seed=options.seed)
        model.annotate()
        _results.write_data(adata, stage)
        _results.write_report(model, adata, stage, groupby="label", fdr=_FDR)
    print("\nRecovery of the truth (1 is perfect):")
    for name, score in _recovery(model).items():
        print(f"  {score:.3f}  {name}")


def _recovery(model: DeltaTopic) -> dict[str, float]:
    adata = model.adata
    pairs = match_topics(adata.obsm["theta"], adata.obsm[_keys.PROPORTIONS])
    partners = pairs.set_index("first")["second"][model.topics].to_numpy()
    scores = {
        "cells: NMI of the largest topic with the true one": normalized_mutual_info_score(
            adata.obs["label"], adata.obs[_keys.DOMINANT_TOPIC]
        ),
        "cells: correlation of the topic proportions": pairs["correlation"].mean(),
    }
    for component in model.components:
        truth, fitted = adata.varm[component], model.get_loadings(component)[partners].to_numpy()
        calls = model.get_gene_table(component, _FDR)
        true_effects = truth[
            model.genes.get_indexer(calls["gene"]), pd.Index(partners).get_indexer(calls["topic"])
        ]
        scores[f"{component}: correlation of the loadings"] = np.corrcoef(truth.ravel(), fitted.ravel())[0, 1]
        scores[f"{component}: share of the {len(calls):,} gene calls at {_FDR:.0%} FDR that are right"] = (
            np.mean(true_effects * calls["effect"] > 0)
        )
    return scores
