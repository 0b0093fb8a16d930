import numpy as np
import pandas as pd
import pytest
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from scvi.train import SaveCheckpoint

from tests.ecosystem.models import untrained


def test_save_checkpoint_keeps_and_restores_the_best_model(name, tmp_path):
    model = untrained(name)
    # The highest loss comes early, so restoring it cannot pass for keeping the last weights.
    saver = SaveCheckpoint(tmp_path, monitor="elbo_validation", mode="max", load_best_on_end=True)
    model.train(max_epochs=5, callbacks=[saver], enable_checkpointing=True, enable_progress_bar=False)
    assert saver.best_model_score == pytest.approx(model.history["elbo_validation"].max().item())
    best = type(model).load(saver.best_model_path, model.adata.copy())
    other_cells = type(model).load(saver.best_model_path, model.adata[:20].copy())
    as_saved = type(model).load(saver.best_model_path).get_latent_representation(other_cells.adata)
    np.testing.assert_array_equal(other_cells.get_latent_representation(), as_saved)
    with pytest.raises(ValueError, match="cells that it was trained on"):
        other_cells.finish()
    # A getter works out what the save lacks, and changes no weight.
    best.get_variance_components() if name == "NoisyTopic" else best.annotate()
    np.testing.assert_array_equal(best.get_latent_representation(other_cells.adata), as_saved)
    best.finish()
    np.testing.assert_allclose(best.get_latent_representation(), model.get_latent_representation(), atol=1e-5)


def test_scvis_early_stopping(name):
    model = untrained(name)
    model.train(
        max_epochs=50,
        early_stopping=True,
        early_stopping_patience=2,
        early_stopping_min_delta=1e6,
        enable_progress_bar=False,
    )
    assert len(model.history["elbo_validation"]) == 3


def test_loggers_get_what_history_has(name, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    model, loggers = untrained(name), [CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "board")]
    model.train(max_epochs=3, logger=loggers, callbacks=[LearningRateMonitor()], enable_progress_bar=False)
    expected = model.history["elbo_train"]["elbo_train"]
    table = pd.read_csv(f"{loggers[0].log_dir}/metrics.csv")
    np.testing.assert_allclose(table["elbo_train"].dropna(), expected, rtol=1e-5)
    assert table.filter(like="lr-").max().max() > 0
    board = events.EventAccumulator(loggers[1].log_dir).Reload()
    np.testing.assert_allclose([event.value for event in board.Scalars("elbo_train")], expected, rtol=1e-5)
