"""The figures of docs/benchmarks/modalities.md: `python -m tests.benchmarks.modalities [PART ...]`.

Run it on one thread. The peers need `pip install mofapy2`, and their results are kept in the temporary folder.
"""

import argparse
import tempfile
import time
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import scvi
from mudata import MuData
from scipy import sparse
from sklearn.metrics import adjusted_rand_score, f1_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.extmath import randomized_svd

import deltatopic_scvi as dt
from tests.benchmarks import modalities_peers as peers
from tests.benchmarks.job import gigabytes
from tests.modalities.simulation import score_calls, simulate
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


def joined(**parts):
    return MuData({name: part.copy() for name, part in parts.items()})


def fit(data):
    """The model at its defaults, and what it cost with its gene calls."""
    start = time.process_time()
    (dt.BALSAM.setup_mudata if isinstance(data, MuData) else dt.BALSAM.setup_anndata)(data)
    model = dt.BALSAM(data)
    model.train(enable_progress_bar=False, accelerator="cpu")
    return model, {
        "seconds": time.process_time() - start,
        "ran": f"{model.n_topics} topics, {model.n_epochs} epochs",
    }


def cost(result):
    return {"seconds": float(result["seconds"]), "ran": str(result["ran"])}


def lsi(counts):
    """Thirty components of TF-IDF, without the first, at unit length."""
    weighted = counts.multiply(1 / counts.sum(1)).multiply(np.log1p(counts.shape[0] / counts.sum(0))).tocsr()
    cells, lengths, _ = randomized_svd(weighted, 30, n_iter=7, random_state=0)
    points = (cells * lengths)[:, 1:]
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def snare(options):
    rna, atac, hidden = read("snare_cortex", "atac", 0.2)
    labels, rows = rna.obs["cell_class"].to_numpy(str), {}

    def held_out(both, chromatin):
        return {
            "both": f1(both, labels),
            "held out": f1(chromatin, labels[hidden]),
            "held out, transferred": transferred_f1(both[~hidden], chromatin, labels, hidden),
        }

    rows["LSI"] = {"alone": f1(lsi(atac.X), labels)}
    for name, data in {
        "chromatin": atac.copy(),
        "RNA": rna.copy(),
        "both": joined(rna=rna, atac=atac),
    }.items():
        model, spent = fit(data)
        rows[f"ours, {name}"] = {
            "both" if name == "both" else "alone": f1(model.get_latent_representation(), labels)
        }
        rows[f"ours, {name}"] |= spent
    model, spent = fit(joined(rna=rna[~hidden], atac=atac[~hidden]))
    both, chromatin = map(model.get_latent_representation, (joined(rna=rna, atac=atac), atac[hidden]))
    rows["ours, both, 80% of nuclei"] = held_out(both, chromatin) | spent
    result = cached("snare-multivi", options.cap, peers.multivi, rna, atac, hidden)
    rows["MultiVI, 80% of nuclei"] = held_out(result["both"], result["chromatin"]) | cost(result)
    views = {"rna": peers.log_normalised(rna.X), "atac": peers.log_normalised(atac.X)}
    result = cached("snare-mofa", options.cap, peers.mofa, views)
    rows["MOFA+"] = {"both": f1(result["both"], labels)} | cost(result)
    return pd.DataFrame.from_dict(rows, "index")


def cite(options):
    rna, protein, hidden = read("cite_pbmc", "protein", 0.3)
    truth = centred_logs(protein.X.toarray())
    model, spent = fit(joined(rna=rna, protein=protein[~hidden]))
    depth = float(np.median(np.ravel(protein.X[~hidden].sum(1))))
    ours = model.get_normalized_expression(rna[hidden], modality="protein", library_size=depth)
    totalvi = cached("cite-totalvi", options.cap, peers.totalvi, rna, protein, hidden)
    views = {"rna": peers.log_normalised(rna.X), "protein": np.where(hidden[:, None], np.nan, truth)}
    mofa = cached("cite-mofa", options.cap, peers.mofa, views)
    results = {
        "ours": (centred_logs(ours.to_numpy()), spent),
        "totalVI": (centred_logs(totalvi["predicted"]), totalvi),
        "MOFA+": (mofa["predicted"][hidden], mofa),
    }
    rows = {
        name: {"correlation": correlation(predicted, truth[hidden])} | cost(result)
        for name, (predicted, result) in results.items()
    }
    return pd.DataFrame.from_dict(rows, "index")


def calls(_):
    """Over five simulations, the false share of all their calls."""
    scores = []
    for seed in range(5):
        mdata = simulate(2500, 1000, 30, 5000, 8, seed=seed, missing=0.1, twins=seed % 2 == 0)
        scores.append(score_calls(fit(mdata)[0], mdata))
    table = (
        pd.concat(scores).assign(false=lambda table: table["false"] * table["calls"]).groupby(level=0).mean()
    )
    return table.assign(false=table["false"] / table["calls"])


def open_peaks(label, n_peaks, n_open):
    """Cells x `n_open`: each cell has one open peak in each of so many stretches of the genome."""
    rng, width, n_types = np.random.default_rng(0), n_peaks // n_open, label.max() + 1
    odds = rng.lognormal(0, 1, n_peaks) * np.exp(1.5 * (rng.random((n_types, n_peaks)) < 0.03))
    odds = odds.reshape(n_types, n_open, width).cumsum(2)
    quantiles = (odds[..., None] / odds[:, :, -1:, None] < (np.arange(256) + 0.5) / 256).sum(
        2, dtype=np.uint8
    )
    peaks, stretches = np.empty((len(label), n_open), np.int32), np.arange(n_open)
    for cell, kind in enumerate(label):
        peaks[cell] = stretches * width + quantiles[kind, stretches, rng.integers(256, size=n_open)]
    return peaks


def atlas_of_peaks(n_cells, n_peaks=200_000, n_open=5000, n_types=12):
    label = np.random.default_rng(1).integers(n_types, size=n_cells)
    path = CACHE.with_name("deltatopic-benchmarks") / f"peaks_{n_cells}x{n_peaks}x{n_open}.npy"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        np.save(path, open_peaks(label, n_peaks, n_open))
    peaks, offsets = np.load(path).ravel(), np.arange(n_cells + 1, dtype=np.int32) * n_open
    counts = sparse.csr_matrix((np.ones(len(peaks), np.float32), peaks, offsets), (n_cells, n_peaks))
    return anndata.AnnData(counts), label


def scale(options):
    """Run it alone, on two cores."""
    adata, label = atlas_of_peaks(options.cells)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = gigabytes("VmRSS"), time.perf_counter()
    model, spent = fit(adata)
    spent |= {"wall seconds": time.perf_counter() - start, "GB beyond the data": gigabytes() - before}
    topics = model.get_latent_representation(indices=np.arange(2000), refine=False).argmax(1)
    return pd.DataFrame([spent | {"ARI": adjusted_rand_score(label[:2000], topics)}])


def main():
    parts = {part.__name__: part for part in (snare, cite, calls, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=int, default=180, help="CPU seconds for each fit of a peer")
    parser.add_argument("--seed", type=int, default=0, help="of our training")
    parser.add_argument("--cells", type=int, default=100_000, help="for `scale`")
    parser.add_argument("parts", nargs="*", default=["snare", "cite", "calls"])
    options = parser.parse_args()
    scvi.settings.seed = options.seed
    fit(simulate())  # loads the compiled kernels
    for name in options.parts:
        print(name, parts[name](options).round(3).to_string(na_rep=""), sep="\n", flush=True)


if __name__ == "__main__":
    main()
