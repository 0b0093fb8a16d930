import pytest

from tests.ecosystem.models import untrained

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tune():
    """Ray on the loopback address, without its dashboard process, which queries cloud providers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        for package in ("hyperopt", "ray.tune", "scib_metrics"):
            pytest.importorskip(package)
        import ray

        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=2**27)
        yield ray.tune
        ray.shutdown()


def test_two_trials_find_the_better_number_of_topics(tune, name, tmp_path):
    from scvi.autotune import run_autotune

    model = untrained(name)
    experiment = run_autotune(
        type(model),
        model.adata,
        metrics="reconstruction_loss_validation",
        mode="min",
        search_space={
            "model_params": {"n_topics": tune.grid_search([1, 3])},
            "train_params": {"max_epochs": 8},
        },
        num_samples=1,
        searcher="random",
        scheduler="fifo",
        seed=0,
        resources={"cpu": 1},
        logging_dir=str(tmp_path),
        ignore_reinit_error=True,
    )
    results = experiment.result_grid
    assert not results.errors
    assert [result.metrics["training_iteration"] for result in results] == [8, 8]
    assert (
        results.get_best_result("reconstruction_loss_validation", "min").config["model_params"]["n_topics"]
        == 3
    )
