"""Does a default fit find the programs that are really there? Beside cNMF from PyPI, if asked for.

python -m tests.benchmarks.programs [--seeds 3] [--cnmf REPLICATES] [case ...]

cNMF runs once, on its 2,000 variable genes with a density threshold of 0.5, at the number of topics that its case
names. Its results are kept in the temporary folder.
"""

import argparse
import pickle
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests.reference import load_shared, shared_path

programs = load_shared("programs")
CACHE = Path(tempfile.gettempdir()) / "deltatopic-benchmarks"
INTERFERON_GENES = ["ISG15", "IFI6", "IFIT1", "IFIT3", "MX1", "OAS1", "ISG20", "LY6E"]


def ours(adata, seed, model_class=dt.BALSAM, batch_key=None, **options):
    model_class.setup_anndata(adata, batch_key=batch_key)
    model = model_class(adata, **options)
    model.train(seed=seed, enable_progress_bar=False)
    loadings = model.get_loadings("rho") if model_class is dt.DeltaTopic else model.get_loadings()
    return model.get_latent_representation(), loadings.to_numpy()


def theirs(name, adata, n_topics, n_replicates):
    from cnmf import cNMF

    if not (path := CACHE / f"cnmf_{name}_{n_topics}_{n_replicates}.pickle").exists():
        with tempfile.TemporaryDirectory() as folder:
            counts = anndata.AnnData(adata.X, obs=adata.obs[[]], var=adata.var[[]])
            counts[:, counts.X.getnnz(0) > 0].write_h5ad(f"{folder}/counts.h5ad")
            run = cNMF(folder, name)
            run.prepare(f"{folder}/counts.h5ad", [n_topics], n_replicates, seed=0, num_highvar_genes=2000)
            run.factorize()
            run.combine()
            run.consensus(n_topics, density_threshold=0.5, show_clustering=False, build_ref=False)
            usage, scores = run.load_results(n_topics, density_threshold=0.5)[:2]
        path.write_bytes(
            pickle.dumps((usage.to_numpy(), scores.reindex(adata.var_names).fillna(0).to_numpy()))
        )
    return pickle.loads(path.read_bytes())


def pancreas():
    adata = anndata.read_h5ad(shared_path("data/pancreas.h5ad"))
    adata.X = sparse.csr_matrix(adata.layers["spliced"], dtype=np.float32)
    return adata


def seeded(adata, usage, loadings):
    return {
        "auroc of the seeded topic": programs.score_interferon(adata, usage[:, :1], loadings[:, :1])["auroc"]
    }


def activity(adata, usage, loadings):
    found = programs.recovery(adata, usage, loadings)["usage"]
    return {"activity": found.iloc[-1], "identities": found.iloc[:-1].mean()}


def planted(adata, usage, loadings):
    return dict(
        zip(("in 30%", "in 10%", "in 3%"), programs.recovery(adata, usage, loadings)["usage"], strict=True)
    )


def mixing(adata, usage, _):
    return {"mixing error": programs.mixing_error(adata.obs[programs.CELL_LINES], usage)}


def types(adata, usage, loadings):
    return {
        "median largest proportion": np.median(usage.max(1)),
        "NMI": normalized_mutual_info_score(adata.obs["label"], usage.argmax(1)),
        "identity": programs.identity_precision(adata.obs["label"], usage),
        "diversity": programs.diversity(usage, loadings),
        "largest loading": loadings.max(),
    }


def blood():
    return programs.load("pbmc_facs")


def mixtures():
    return programs.load("rna_mixtures")


THREE = {"n_topics": 3, "batch_key": "batch"}
# The data, its score, our options, and cNMF's number of topics.
CASES = {
    "interferon": (programs.interferon, programs.score_interferon, {}, 20),
    "seeded": (programs.interferon, seeded, {"inclusion_prior": {"IFN": INTERFERON_GENES}}, None),
    "activity": (programs.identities_and_activity, activity, {}, 20),
    "planted": (lambda: programs.plant(blood()), planted, {}, 20),
    "mixtures": (mixtures, mixing, THREE, 3),
    "mixtures-identity-link": (
        mixtures,
        mixing,
        THREE | {"model_class": dt.NoisyTopic, "link": "identity"},
        None,
    ),
    "blood-6": (blood, types, {"n_topics": 6}, 6),
    "blood": (blood, types, {}, 20),
    "pancreas": (pancreas, types, {"model_class": dt.DeltaTopic}, 20),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cnmf", type=int, default=0, metavar="REPLICATES")
    arguments = parser.parse_args()
    CACHE.mkdir(exist_ok=True)
    for name in arguments.cases:
        load, score, options, n_topics = CASES[name]
        adata, columns = load(), {}
        if fits := [ours(adata, seed, **options) for seed in range(arguments.seeds)]:
            figures = pd.DataFrame([score(adata, *fit) | {"topics": fit[0].shape[1]} for fit in fits])
            figures["agreement with the next seed"] = [
                programs.agreement(fit[0], other[0])
                for fit, other in zip(fits, [*fits[1:], fits[0]], strict=True)
            ]
            columns = dict(figures.agg(["mean", "min", "max"]).T.items())
        if arguments.cnmf and n_topics:
            columns["cNMF"] = pd.Series(
                score(adata, *theirs(name, adata, n_topics, arguments.cnmf)) | {"topics": n_topics}
            )
        print(f"\n{name}\n{pd.DataFrame(columns).round(4).to_string(na_rep='')}", flush=True)
