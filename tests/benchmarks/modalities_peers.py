"""totalVI, MultiVI and MOFA+ at their defaults, each stopped at a cap of CPU time.

Each gives its cells' coordinates or predictions, the CPU seconds of its fit, and in words what ran.
"""

import contextlib
import io
import time

import numpy as np
import scvi
from lightning.pytorch.callbacks import Callback
from mudata import MuData

N_FACTORS = 20
"""MOFA+ has no default."""
N_VARIABLE = {"rna": 2000, "atac": 5000}
"""MOFA+ takes dense matrices, so it gets the most variable features, as its manual advises."""


class Cap(Callback):
    def __init__(self, seconds):
        self.start, self.seconds = time.process_time(), seconds

    def spent(self):
        return time.process_time() - self.start

    def on_train_epoch_end(self, trainer, _):
        trainer.should_stop |= self.spent() > self.seconds


def _train(model, seconds):
    cap = Cap(seconds)
    model.train(callbacks=[cap], accelerator="cpu", enable_progress_bar=False)
    ending = "capped" if cap.spent() > seconds else "ended by itself"
    return {"seconds": cap.spent(), "ran": f"{ending} after {model.trainer.current_epoch} epochs"}


def totalvi(rna, protein, hidden, seconds):
    """The hidden cells are a batch without proteins, as in its tutorial on imputing them."""
    scvi.settings.seed = 0
    adata = rna[:, _most_variable(log_normalised(rna.X), 4000)].copy()
    adata.obsm["protein"] = protein.to_df().mul(~hidden, axis=0)
    adata.obs["batch"] = np.where(hidden, "hidden", "seen")
    scvi.model.TOTALVI.setup_anndata(adata, protein_expression_obsm_key="protein", batch_key="batch")
    model = scvi.model.TOTALVI(adata)
    result = _train(model, seconds)
    predicted = model.get_normalized_expression(
        indices=np.flatnonzero(hidden), transform_batch="seen", n_samples=10, include_protein_background=True
    )[1]
    return result | {"predicted": predicted.to_numpy()}


def multivi(rna, atac, hidden, seconds):
    scvi.settings.seed = 0

    def joined(rows, rna_kept=1):
        mdata = MuData({"rna": rna[rows].copy(), "atac": atac[rows].copy()})
        mdata["rna"].X = mdata["rna"].X * rna_kept
        mdata.obs["_indices"] = np.arange(mdata.n_obs)  # only its setup writes this, and new data needs it
        return mdata

    training = joined(~hidden)
    scvi.model.MULTIVI.setup_mudata(training, modalities={"rna_layer": "rna", "atac_layer": "atac"})
    model = scvi.model.MULTIVI(training, n_genes=rna.n_vars, n_regions=atac.n_vars)
    return _train(model, seconds) | {
        "both": model.get_latent_representation(joined(slice(None))),
        "chromatin": model.get_latent_representation(joined(hidden, rna_kept=0)),
    }


def log_normalised(counts):
    totals = np.ravel(counts.sum(1))
    return counts.multiply(np.median(totals) / totals[:, None]).tocsr().log1p()


def _most_variable(values, number):
    variances = np.ravel(values.power(2).mean(0)) - np.ravel(values.mean(0)) ** 2
    return np.sort(np.argsort(-variances)[:number])


def mofa(views, seconds):
    """`views` are sparse cells x features, or dense with NaN for missing cells. Gives factors and fitted views."""
    from mofapy2.run.entry_point import entry_point

    dense = [
        values
        if isinstance(values, np.ndarray)
        else values[:, _most_variable(values, N_VARIABLE[name])].toarray()
        for name, values in views.items()
    ]
    cap, fit = Cap(seconds), entry_point()
    with contextlib.redirect_stdout(io.StringIO()):
        fit.set_data_options(use_float32=True)
        fit.set_data_matrix([[values.copy()] for values in dense], views_names=list(views))
        fit.set_model_options(factors=N_FACTORS)
        fit.set_train_options(seed=0, quiet=True)
        fit.build()
        factors, n_updates = fit.model.nodes["Z"], 0
        update = factors.update

        def capped_update(*arguments):
            nonlocal n_updates
            if cap.spent() > seconds:
                raise TimeoutError
            n_updates += 1
            update(*arguments)

        factors.update, ending = capped_update, "capped"
        with contextlib.suppress(TimeoutError):
            fit.run()
            ending = "converged"
    cells = factors.getExpectation()
    predicted = cells @ fit.model.nodes["W"].getExpectation()[-1].T + np.nanmean(dense[-1], 0)
    ran = f"{ending} after {n_updates} iterations"
    return {"seconds": cap.spent(), "ran": ran, "both": cells, "predicted": predicted[:, :100]}
