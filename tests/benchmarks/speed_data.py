"""Large simulated data for the speed benchmark, written once."""

import anndata
import h5py
import numba
import numpy as np
import pandas as pd
from scipy import sparse

ATLAS_CELLS, N_GENES = 227_331, 11_418
DEPTHS = {"spliced": 2500, "unspliced": 700}


@numba.njit
def _draw_from_urns(rates, depths, rng):
    """Dirichlet-multinomial counts by Pólya's urn, which takes a draw per molecule and not per gene."""
    n_cells, n_genes = rates.shape
    offsets, counts = np.zeros(n_cells + 1, np.int32), np.zeros(n_genes, np.float32)
    genes, values, done = np.empty(depths.sum(), np.int32), np.empty(depths.sum(), np.float32), 0
    for cell in range(n_cells):
        bounds, drawn = rates[cell].astype(np.float64).cumsum(), np.empty(depths[cell], np.int64)
        for i in range(depths[cell]):
            ticket = rng.random() * (bounds[-1] + i) - i
            drawn[i] = drawn[int(ticket + i)] if ticket < 0 else np.searchsorted(bounds[:-1], ticket)
            counts[drawn[i]] += 1
        for gene in np.flatnonzero(counts):
            genes[done], values[done], counts[gene] = gene, counts[gene], 0
            done += 1
        offsets[cell + 1] = done
    return values[:done].copy(), genes[:done].copy(), offsets


def simulate(n_cells, n_genes=N_GENES, n_topics=32):
    """Each cell is nine tenths of one topic. A tenth of the genes have a ρ in it, and a twentieth a δ."""
    rng, shape = np.random.default_rng(0), (n_topics, n_genes)
    bias = rng.normal(-1.5, 1.8, n_genes).astype(np.float32)
    rho, delta = (
        np.float32(rng.normal(0, 1.2, shape) * (rng.random(shape) < share)) for share in (0.1, 0.05)
    )
    labels, layers = np.arange(n_cells) % n_topics, {}
    theta = rng.gamma(np.where(np.eye(n_topics)[labels], 9, 1 / (n_topics - 1)))
    theta = np.float32(theta / theta.sum(1, keepdims=True))
    for layer, loadings in {"spliced": rho + delta, "unspliced": rho}.items():
        blocks = []
        for part in np.array_split(theta, -(-n_cells // 256)):
            depths = rng.poisson(DEPTHS[layer] * rng.lognormal(0, 0.4, len(part)))
            arrays = _draw_from_urns(np.exp(part @ loadings + bias), depths, rng)
            blocks.append(sparse.csr_matrix(arrays, shape=(len(part), n_genes)))
        layers[layer] = sparse.vstack(blocks, format="csr")
    obs = pd.DataFrame({"label": labels}, [f"cell_{i}" for i in range(n_cells)])
    return anndata.AnnData(
        obs=obs, var=pd.DataFrame(index=[f"gene_{i}" for i in range(n_genes)]), layers=layers
    )


def simulated_file(cache, n_cells, n_genes=N_GENES, n_topics=32):
    path = cache / f"{n_cells}x{n_genes}x{n_topics}.h5ad"
    if not path.exists():
        simulate(n_cells, n_genes, n_topics).write_h5ad(cache / "partial.h5ad")
        (cache / "partial.h5ad").rename(path)
    return path


def million_file(cache):
    """A million cells that repeat the atlas, sorted by topic as real files often are."""
    path, partial = cache / "million.h5ad", cache / "partial_million.h5ad"
    if path.exists():
        return path
    adata = anndata.read_h5ad(simulated_file(cache, ATLAS_CELLS))
    labels, rows = adata.obs["label"].to_numpy(), np.arange(1_000_000) % ATLAS_CELLS
    rows = rows[np.argsort(labels[rows], kind="stable")]
    obs = pd.DataFrame({"label": labels[rows]}, [f"cell_{i}" for i in range(len(rows))])
    anndata.AnnData(obs=obs, var=adata.var).write_h5ad(partial)
    with h5py.File(partial, "a") as file:
        for layer in DEPTHS:
            first, *rest = np.array_split(rows, 50)
            anndata.io.write_elem(
                file["layers"], layer, adata.layers[layer][first], dataset_kwargs={"indptr_dtype": "int64"}
            )
            for part in rest:
                anndata.io.sparse_dataset(file["layers"][layer]).append(adata.layers[layer][part])
    return partial.rename(path)
