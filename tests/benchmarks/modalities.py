"""The figures of docs/modalities.md: `python -m tests.benchmarks.modalities [--cap SECONDS] [PART ...]`.

Run it on one thread. The peers need `pip install mofapy2`, and their results are kept in the temporary folder.
"""

import tempfile
from pathlib import Path

import anndata
import numpy as np
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from tests.reference import shared_path

CACHE = Path(tempfile.gettempdir()) / "deltatopic-modalities"


def read(study, other, hidden_share):
    """The RNA, the other modality, and which cells have one of them hidden."""
    rna, other = (anndata.read_h5ad(shared_path(f"data/{study}_{name}.h5ad")) for name in ("rna", other))
    for part in (rna, other):
        part.X = part.X.astype(np.float32)
    return rna, other, np.random.default_rng(0).permutation(rna.n_obs) < hidden_share * rna.n_obs


def f1(points, labels):
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return f1_score(
        labels, cross_val_predict(KNeighborsClassifier(15), points, labels, cv=folds), average="macro"
    )


def transferred_f1(reference, points, labels, hidden):
    """Of the hidden cells at `points`, by their neighbours among the others."""
    predicted = KNeighborsClassifier(15).fit(reference, labels[~hidden]).predict(points)
    return f1_score(labels[hidden], predicted, average="macro")


def centred_logs(counts):
    logs = np.log1p(counts)
    return logs - logs.mean(1, keepdims=True)


def correlation(predicted, truth):
    return np.mean([np.corrcoef(*pair)[0, 1] for pair in zip(predicted.T, truth.T, strict=True)])


def cached(name, cap, function, *arguments):
    path = CACHE / f"{name}-{cap}.npz"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        np.savez(path, **function(*arguments, cap))
    return dict(np.load(path))
