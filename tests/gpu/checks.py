"""What must hold on any device. They need no pytest, so that `tests.benchmarks.gpu` can run them anywhere.

Each takes `using`, which makes a context in which the device exists, and gives its name as `accelerator`.
"""

import copy
import inspect
import tempfile
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import sparse
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import deltatopic_scvi as dt
from tests import small
from tests.gpu import fits

CARD_TOLERANCE = 0.2
"""A card draws its own noise, so its fit differs from the CPU's as two seeds' fits do."""
_ROWS = range(0, fits.N_CELLS // 4, 3)


def getters(model):
    """Every `get_*` of ours, found by name so that no new one is missed, and the options that take another path."""
    calls = {}
    arguments = {
        "indices": _ROWS,
        "n_mc_samples": 2,
        "component": model.components[-1],
        "first": model.topics[0],
        "second": model.topics[1],
    }
    for name, function in inspect.getmembers(type(model), inspect.isfunction):
        if name.startswith("get_") and function.__module__.startswith("deltatopic_scvi"):
            takes, options = (
                inspect.signature(function).parameters,
                arguments | {"refine": name == "get_proportions"},
            )
            calls[name] = partial(function, model, **{key: options[key] for key in options.keys() & takes})
            if "modality" in takes and len(model.modalities) > 1:
                calls[f"{name} of proteins"] = partial(calls[name], modality="protein")
    del calls["get_topic_stability"], calls["get_var_names"]  # neither touches a tensor
    if any(part.dispersion == "gene" for part in model.module.spec.modalities.values()):
        calls.pop("get_differential_noise", None)  # which needs a dispersion for each topic
    batch = {"transform_batch": 0} if model.module.n_batches > 1 else {}
    return calls | {
        "a draw": partial(calls["get_latent_representation"], give_mean=False),
        "drawn expression": partial(calls["get_normalized_expression"], n_samples=2, **batch),
        "drawn counts": lambda: model.posterior_predictive_sample(indices=_ROWS).mean(),
        "differential_expression": lambda: model.differential_expression(
            idx1=_ROWS[:10], idx2=_ROWS[10:], n_samples_overall=20, batch_correction=bool(batch), silent=True
        )["scale1"].sort_index(),
        "annotate": lambda: model.annotate(refine=False) or model.adata.obsm["X_topics"],
    }


def numbers(result):
    """All the numbers in whatever a getter gives."""
    if isinstance(result, torch.distributions.Distribution):
        result = [result.mean, result.variance]
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return np.concatenate([numbers(part) for part in result])
    if isinstance(result, pd.DataFrame):
        result = result.select_dtypes("number")
    return np.asarray(result.todense() if isinstance(result, sparse.COO) else result, dtype=float).ravel()


def assert_close(found, expected, tolerance, name):
    """On average, as a share of the expected values' size."""
    found, expected = numbers(found), numbers(expected)
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(expected), name)
    found, expected = found[np.isfinite(expected)], expected[np.isfinite(expected)]
    error = np.abs(found - expected).sum() / max(np.abs(expected).sum(), 1e-12)
    assert error <= tolerance, f"{name} differs from the CPU's by {error:.2g} of its size"


def outcome(model, like=None):
    """What a fit found. Topics of about one size may swap numbers, so they are put in the order of `like`'s."""
    theta = model.get_latent_representation(refine=False)
    order = linear_sum_assignment(cdist((theta if like is None else like["proportions"]).T, theta.T))[1]
    tables = [table.to_numpy()[:, order] for table in model._feature_tables(model.modalities[0]).values()]
    return {"proportions": theta[:, order], "ELBO": model.history["elbo_train"], "gene tables": tables}


def a_fit_and_its_getters_equal_the_cpus(using, fit, tolerance):
    """The fit may differ by `tolerance`. Given a fit, the getters differ only by rounding."""
    with tempfile.TemporaryDirectory() as folder:
        with using() as accelerator:
            model = fit(accelerator)
            assert model.device.type == accelerator
            assert model.results_ is not None, "The last step of training failed."
            answers = {name: call() for name, call in getters(model).items()}
            model.save(folder)
        moved = type(model).load(folder, model.adata, accelerator="cpu")
    for name, call in getters(moved).items():
        assert_close(answers[name], call(), 5e-3, name)
    expected = outcome(fit("cpu"))
    for name, found in outcome(moved, like=expected).items():
        assert_close(found, expected[name], tolerance, name)


def assert_same(first, second):
    for (name, found), expected in zip(outcome(first).items(), outcome(second).values(), strict=True):
        np.testing.assert_array_equal(numbers(found), numbers(expected), name)


def streamed_and_resumed_fits_repeat_a_plain_one(using):
    def crash(trainer, _):
        if trainer.current_epoch == 1:
            raise InterruptedError

    with using() as accelerator, tempfile.TemporaryDirectory() as folder:
        plain = fits.balsam(accelerator)
        with patch("deltatopic_scvi.train._minibatches._on_device_if_it_fits", lambda cells, _: cells):
            assert_same(fits.balsam(accelerator), plain)
        with np.testing.assert_raises(InterruptedError):
            fits.balsam(
                accelerator, checkpoint_dir=folder, callbacks=[LambdaCallback(on_train_epoch_start=crash)]
            )
        assert_same(fits.balsam(accelerator, checkpoint_dir=folder), plain)


def a_cpu_model_loads_on_the_device(using):
    model = fits.balsam("cpu")
    with using() as accelerator, tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        moved = dt.BALSAM.load(folder, model.adata, accelerator=accelerator)
        assert moved.device.type == accelerator
        assert_close(moved.get_proportions(), model.get_proportions(), 5e-3, "proportions")


def a_consensus_runs_on_the_device(using):
    def search(accelerator):
        adata, train = fits.counts(), {"max_epochs": 1, "accelerator": accelerator}
        dt.BALSAM.setup_anndata(adata)
        model = dt.tl.consensus(adata, dt.BALSAM, seeds=3, train_kwargs=train, progress=False)
        assert model.device.type == accelerator
        return model.get_topic_stability()["stability"]

    with using() as accelerator:
        found = search(accelerator)
    assert_close(found, search("cpu"), 0.05, "stability")


def half_precision_stays_within_the_steps(using, fit, precision):
    """The start is that of full precision, and so is the last step, given the trained weights."""
    starts = []
    watch = LambdaCallback(
        on_train_start=lambda _, plan: starts.append(copy.deepcopy(plan.module.state_dict()))
    )
    with using() as accelerator:
        full, half = (fit(accelerator, precision=kind, callbacks=[watch]) for kind in ("32-true", precision))
        torch.testing.assert_close(*starts, rtol=0, atol=0)
        assert_close(half.history["elbo_train"], full.history["elbo_train"], 0.05, "ELBO")
        later = fit(accelerator, precision=precision, finish=False)
        later.finish()
        assert_same(half, later)


def torchs_deterministic_mode_accepts_a_fit(using, fit):
    with using() as accelerator:
        try:
            assert fit(accelerator, deterministic=True).results_ is not None
        finally:
            torch.use_deterministic_algorithms(False)


def a_step_never_waits_for_the_card(using):
    with using() as accelerator:
        model = fits.deltatopic(accelerator, finish=False)
        resident = model.read().read().to(model.device)
        with _forbidding_waits(accelerator):
            loss = model.module.train()(resident.take(np.arange(100)), loss_kwargs={"n_obs": fits.N_CELLS})[
                2
            ].loss
            loss.backward()
        assert loss.isfinite()


def only_large_data_goes_to_the_card_by_default(using):
    with using() as accelerator:
        for n_cells, expected in ((300, "cpu"), (10_000, accelerator)):
            assert (
                small.fit(small.simulate(n_cells), accelerator="auto", max_epochs=1).device.type == expected
            )


@contextmanager
def _forbidding_waits(accelerator):
    set_mode = torch.cuda.set_sync_debug_mode if accelerator == "cuda" else lambda _: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


WITH_ANY_DEVICE = [
    streamed_and_resumed_fits_repeat_a_plain_one,
    a_cpu_model_loads_on_the_device,
    a_consensus_runs_on_the_device,
]


def on_a_card():
    """Every check, by name."""
    found = {
        f"{fit.__name__}: the fit and its getters": partial(
            a_fit_and_its_getters_equal_the_cpus, fit=fit, tolerance=CARD_TOLERANCE
        )
        for fit in fits.FITS
    }
    for fit in fits.EACH_LIKELIHOOD:
        found[f"{fit.__name__}: deterministic=True"] = partial(
            torchs_deterministic_mode_accepts_a_fit, fit=fit
        )
        for precision in ("16-mixed", "bf16-mixed"):
            check = partial(half_precision_stays_within_the_steps, fit=fit, precision=precision)
            found[f"{fit.__name__}: {precision}"] = check
    return found | {
        check.__name__: check
        for check in (
            *WITH_ANY_DEVICE,
            a_step_never_waits_for_the_card,
            only_large_data_goes_to_the_card_by_default,
        )
    }
