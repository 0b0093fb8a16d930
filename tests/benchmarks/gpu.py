"""The checks and the timings on a card, on simulated data, with only the package's own dependencies.

    python -m tests.benchmarks.gpu [--authors ENVIRONMENT]

It ends within ten minutes: a run that would take longer shows where it stood.
"""

import argparse
import faulthandler
import logging
import sys
import tempfile
import traceback
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from anndata import AnnData
from lightning import Callback
from scipy import sparse
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests import small
from tests.benchmarks import speed, speed_data
from tests.benchmarks.job import epoch_clock, timed
from tests.gpu import checks

SECONDS_ALLOWED = 570
DISTINCT_CELLS = 32_000
"""The atlas repeats so many, since simulating all of its cells would use up too much of the time."""
FEW_CELLS, FEW_GENES = 3000, 2000
AUTHORS_CELLS, AUTHORS_BATCH_SIZES = 8000, (128, 512, 2048)


def run_checks(device):
    """Whether all of them pass."""
    passed = True
    for name, check in checks.on_a_card().items():
        try:
            print(f"ok      {name} ({timed(check, lambda: nullcontext(device))[0]:.1f} s)", flush=True)
        except Exception:
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
            passed = False
    return passed


def whole_fit(adata, device, n_topics=None):
    """From `setup_anndata` to annotated cells and gene calls. These lie on the host, so the card is waited for."""
    model = small.train(small.build(adata, n_topics=n_topics), accelerator=device, max_epochs=None)
    model.annotate()
    for component in model.components:
        model.get_gene_table(component)


def few_cells(options):
    adata = dt.datasets.simulate(min(FEW_CELLS, options.cells), min(FEW_GENES, options.genes))
    # The first fit of each compiles or loads its kernels.
    here, on_cpu = (
        min(timed(whole_fit, adata, device)[0] for _ in range(2)) for device in (options.device, "cpu")
    )
    print(
        f"{adata.shape}: {here:.2f} s, and {on_cpu:.2f} s on {torch.get_num_threads()} CPU threads (target: no slower)"
    )


def simulate_atlas(options):
    some = speed_data.simulate(min(DISTINCT_CELLS, options.cells), options.genes, options.topics)
    rows = np.arange(options.cells) % some.n_obs
    layers = {layer: some.layers[layer][rows] for layer in small.LAYERS}
    obs = some.obs.iloc[rows].set_axis([f"cell_{number}" for number in range(len(rows))])
    return AnnData(obs=obs, var=some.var, layers=layers)


def atlas(adata, options):
    if on_card := options.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = timed(whole_fit, adata, options.device, options.topics)[0]
    score = normalized_mutual_info_score(adata.obs["label"], adata.obs["topic"])
    print(f"{adata.shape}: {seconds:.2f} s (target: 5), with an NMI of {score:.3f} against the true types")
    if on_card:
        print(f"device memory: {torch.cuda.max_memory_allocated() / 1e9:.2f} GB at the peak (target: 8)")


def training_rate(adata, options):
    model, clock = small.build(adata, n_topics=options.topics), epoch_clock(Callback)
    small.train(model, accelerator=options.device, max_epochs=4, finish=False, callbacks=[clock])
    print(f"training: {(rate := adata.n_obs / clock.seconds()):,.0f} cells per second (target: 1,000,000)")
    return rate


def authors_rate(adata, options):
    """At the batch size that suits their package best."""
    with tempfile.TemporaryDirectory() as folder:
        for layer in small.LAYERS:
            sparse.save_npz(f"{folder}/simulated_{layer}.npz", adata.layers[layer][:AUTHORS_CELLS], False)
        job = SimpleNamespace(cache=folder, device=options.device, threads=torch.get_num_threads())
        python, data = options.authors / "bin" / "python", {"data": "simulated", "epochs": 3}
        return max(
            speed.run("speed_authors.train", job, python, batch_size=size, **data)["cells/s"]
            for size in AUTHORS_BATCH_SIZES
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "cpu"], help="cpu only tries the command"
    )
    parser.add_argument("--cells", type=int, default=speed_data.ATLAS_CELLS)
    parser.add_argument("--genes", type=int, default=speed_data.N_GENES)
    parser.add_argument("--topics", type=int, default=32)
    parser.add_argument("--authors", type=Path, help="an environment that has the authors' package")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA card. Install a CUDA build of torch, on a machine that has one.")
    if options.authors and not (options.authors / "bin" / "python").exists():
        parser.error(f"{options.authors} is no Python environment.")
    faulthandler.dump_traceback_later(SECONDS_ALLOWED, exit=True)
    sys.stdout.reconfigure(line_buffering=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(f"{torch.cuda.get_device_name() if options.device == 'cuda' else 'CPU'}, torch {torch.__version__}")

    passed = run_checks(options.device)
    few_cells(options)
    adata = simulate_atlas(options)
    atlas(adata, options)
    ours = training_rate(adata, options)
    if options.authors:
        print(f"{ours / authors_rate(adata, options):.1f} times the authors' package (target: 20)")
    else:
        print("The authors' package was not compared. `--authors` names its environment.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
