import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import deltatopic_scvi as dt
from tests import small

SCRIPT = """
import sys
from tests import small

if __name__ == "__main__":
    model = small.fit(small.simulate(1500), max_epochs=None, train_size=0.9, devices=2, strategy=sys.argv[1])
    model.save(f"{sys.argv[2]}/rank_{model.trainer.global_rank}")
"""


@pytest.mark.parametrize(("strategy", "n_saved"), [("ddp", 2), ("ddp_spawn", 1)])
def test_two_processes_converge_to_one_process_fit(tmp_path, strategy, n_saved):
    (tmp_path / "fit.py").write_text(SCRIPT)
    environment = os.environ | {
        "PYTHONPATH": str(small.ROOT),
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, tmp_path / "fit.py", strategy, tmp_path]
    result = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr
    alone = small.fit(small.simulate(1500), max_epochs=None, train_size=0.9)
    ranks = [dt.DeltaTopic.load(folder, alone.adata, "cpu") for folder in tmp_path.glob("rank_*")]
    assert len(ranks) == n_saved
    for model in ranks:
        torch.testing.assert_close(model.module.state_dict(), ranks[0].module.state_dict(), rtol=0, atol=0)
        np.testing.assert_array_equal(model.validation_indices, alone.validation_indices)
        assert len(model.history["elbo_train"]) < 60
        # Counted twice, the loadings' KL would be pressed well below this.
        for term, tolerance in {"elbo_train": 0.002, "kl_global_train": 0.05}.items():
            assert model.history[term].iloc[-1, 0] == pytest.approx(
                alone.history[term].iloc[-1, 0], rel=tolerance
            )
