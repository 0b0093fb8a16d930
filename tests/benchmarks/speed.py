"""Time and peak memory, ours and the peers', on the same data and threads.

    python -m tests.benchmarks.speed [section ...] [--device cuda]

Each job runs in a process of its own, on Linux. `data` writes 19 GB of simulated counts under `--cache`, once.
`pancreas` runs only if it is named: it takes twenty minutes, and builds an environment for the authors' package.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

AUTHORS_REQUIREMENTS = [
    "torch==2.13.0", "pytorch-lightning==1.9.5", "anndata==0.9.2", "numpy<2", "pandas<2", "scanpy<1.10",
    "setuptools<80",
]  # fmt: skip
AUTHORS_EPOCHS = 1000
AVX2 = {
    "NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "", "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2", "OPENBLAS_CORETYPE": "Haswell",
}  # fmt: skip
ATLAS, FEW_CELLS, MANY_TOPICS = {"n_cells": 227_331}, {"n_cells": 500}, {"n_cells": 8000, "n_topics": 128}
USUAL = {"n_cells": 3000, "n_genes": 2000, "n_topics": 8}
TENFOLD = [USUAL | {name: 10 * size} for name, size in USUAL.items()]


def run(job, options, python=sys.executable, environment=None, **arguments):
    module, _, function = job.rpartition(".")
    threads = dict.fromkeys(
        ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(options.threads)
    )
    with tempfile.TemporaryDirectory() as folder:
        request = json.dumps({"cache": str(options.cache), "device": options.device} | arguments)
        done = subprocess.run(
            [python, "-m", f"tests.benchmarks.{module}", function, request, f"{folder}/result.json"],
            env=os.environ | threads | (environment or {}),
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            sys.exit(f"{job} failed:\n{done.stderr[-3000:]}")
        result = json.loads(Path(folder, "result.json").read_text())
    shown = ", ".join(
        f"{name} {value:,.4g}" if value < 1000 else f"{name} {value:,.0f}" for name, value in result.items()
    )
    print(f"{function} {arguments or ''}: {shown}", flush=True)
    return result


def authors_python(options):
    folder = options.authors or options.cache / "authors"
    python = folder / "bin" / "python"
    if not list(folder.glob("lib/*/site-packages/DeltaTopic")):
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", *AUTHORS_REQUIREMENTS], check=True)
        subprocess.run([python, "-m", "pip", "install", "--no-deps", "deltatopic==0.1.0"], check=True)
    return python


def pancreas(options):
    python = authors_python(options)
    run("speed_peers.export", options)
    sizes = (128, 512, 2048) if options.device == "cuda" else (64, 128, 256, 1024)
    theirs = max(
        run("speed_authors.train", options, python, data="simulated", epochs=3, batch_size=size)["cells/s"]
        for size in sizes
    )
    ours = run("speed_jobs.fit_simulated", options)
    print(f"=> {ours['cells/s'] / theirs:.1f}x the authors' cells a second")

    epochs = AUTHORS_EPOCHS if options.full else 40
    theirs = run("speed_authors.train", options, python, data="pancreas", epochs=epochs, batch_size=128)
    run("speed_peers.authors_gain", options)
    their_seconds = theirs["seconds an epoch"] * AUTHORS_EPOCHS
    soonest = run("speed_jobs.reach_authors_gain", options)
    print(f"=> their gain {their_seconds / soonest['seconds']:.0f}x sooner than their {their_seconds:.0f} s")

    ours = run("speed_jobs.fit_pancreas", options)
    for peer in ("nmf", "linear_scvi", "amortized_lda"):
        print(f"=> {run(f'speed_peers.{peer}', options)['seconds'] / ours['seconds']:.1f}x faster")


def data(options):
    others = [{"n_cells": 40_000}, {"n_cells": 8000, "n_genes": 600}]
    run("speed_jobs.prepare", options, shapes=[ATLAS, FEW_CELLS, MANY_TOPICS, USUAL, *TENFOLD, *others])


def interferon(options, environment=None):
    ours = run("speed_jobs.interferon", options, environment=environment)["seconds"]
    # cNMF is quickest with one worker per core, each on one thread.
    one_thread = (environment or {}) | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    sizes = {"replicates": options.replicates, "workers": options.threads}
    theirs = run("speed_peers.cnmf", options, environment=one_thread, **sizes)["seconds"]
    print(
        f"=> {theirs / ours:.0f}x sooner than cNMF's 100 replicates, timed from {options.replicates} of them"
    )
    theirs = run("speed_peers.default_nmf", options, environment=environment)["seconds"]
    print(f"=> {ours / theirs:.1f}x the time of scikit-learn's default NMF")


def atlas(options, environment=None):
    for shape in (ATLAS, FEW_CELLS):
        run("speed_jobs.simulated_job", options, environment=environment, **shape)
    run("speed_jobs.rates", options, environment=environment)


def million(options):
    run("speed_jobs.million", options)


def topics(options):
    run("speed_jobs.simulated_job", options, **MANY_TOPICS)
    run("speed_jobs.calls_on_512_topics", options)


def avx2(options):
    print("With AVX2 alone:")
    interferon(options, AVX2)
    atlas(options, AVX2)


def calls(options):
    for case in (USUAL, *TENFOLD, USUAL | {"n_samples": 60}):
        run("speed_calls.every_call", options, **case)


def refits(options):
    run("speed_jobs.refits", options)


def command(options):
    run("speed_jobs.command_line", options)


def compile_(options):
    with tempfile.TemporaryDirectory() as empty:
        first, later = (
            run("speed_jobs.first_fit", options, environment={"NUMBA_CACHE_DIR": empty}) for _ in range(2)
        )
    print(f"=> {first['seconds'] - later['seconds']:.1f} s of compiling")


SECTIONS = {
    section.__name__.rstrip("_"): section
    for section in (
        data,
        interferon,
        atlas,
        million,
        topics,
        avx2,
        calls,
        refits,
        command,
        compile_,
        pancreas,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(SECTIONS)[:-1], help=" ".join(SECTIONS))
    parser.add_argument("--replicates", type=int, default=10, help="of cNMF, whose time is scaled up to 100")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "deltatopic-benchmarks")
    parser.add_argument("--authors", type=Path, help="an environment that already has the authors' package")
    parser.add_argument("--full", action="store_true", help="run all 1,000 of the authors' epochs, not 40")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    for section in options.sections:
        SECTIONS[section](options)
