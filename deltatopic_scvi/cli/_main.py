"""The command's options and messages."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from .. import __version__

_USER_ERRORS = (ValueError, KeyError, OSError, MemoryError, FloatingPointError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(argv)
    warn_once = cache(partial(_complain, "warning"))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
        try:
            # This import takes seconds, which `--help` and a mistyped option need not wait for.
            import_module(f"._{options.command}", __package__).run(options)
        except _USER_ERRORS as error:
            _complain("error", error.args[0] if isinstance(error, KeyError) else error)
            return 1
        except KeyboardInterrupt:
            _complain("error", "Interrupted.")
            return 130
    return 0


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {message}", file=sys.stderr)


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}, not {text!r}")
        return int(text)

    return whole_number


def _rate(text: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0 and at most 1, not {text!r}")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="deltatopic-scvi", description="Sparse Bayesian topic models for single-cell RNA counts."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    fit, score, demo = (
        commands.add_parser(name, help=summary, description=summary)
        for name, summary in (
            ("fit", "Train a model; write it with an annotated h5ad, gene tables, a plot and a report."),
            ("score", "Find a saved model's topics in new cells, and write the same results."),
            ("demo", "Fit simulated counts, and show how well their truth is recovered."),
        )
    )
    score.add_argument("saved_model", type=_path, metavar="MODEL", help="the folder of fit or of model.save")
    demo.add_argument("--out", type=_path, metavar="DIR", help="default: a new folder, deltatopic-demo")
    for command in (fit, score):
        command.add_argument(
            "inputs",
            nargs="+",
            metavar="INPUT",
            help="an h5ad, h5mu, zarr, loom, h5, mtx or table of counts, or a folder from Cell Ranger, STARsolo, "
            "kb or alevin-fry; NAME=PATH names a sample",
        )
        command.add_argument(
            "--out", type=_path, required=True, metavar="DIR", help="the folder for the results"
        )
        _add_reading_options(command.add_argument_group("reading").add_argument)
        add = command.add_argument_group("model").add_argument
        if command is fit:
            _add_training_options(add)
        _add_model_options(add)
        _add_result_options(command.add_argument_group("results").add_argument)
    for command in (fit, score, demo):
        command.add_argument("--overwrite", action="store_true", help="replace earlier results in DIR")
        command.add_argument("--seed", type=_at_least(0), default=0, metavar="N", help="default: 0")
    return parser


def _add_reading_options(add: Callable[..., object]) -> None:
    add(
        "--ambiguous",
        choices=("auto", "spliced", "unspliced", "separate"),
        help="the layer that ambiguous counts join (default: each tool's own reading)",
    )
    add("--unfiltered", action="store_true", help="read every barcode, not only the called cells")
    add("--var-names", choices=("symbol", "id"), help="how to name genes (default: symbol)")
    add("--sample-key", metavar="COLUMN", help="the obs column of sample names (default: sample)")
    add("--join", choices=("exact", "inner", "outer"), help="if samples differ in genes (default: exact)")
    add("--genes-in", choices=("rows", "columns"), help="for a text table (default: told from its names)")
    add(
        "--modalities",
        nargs="+",
        metavar="NAME",
        help="e.g. rna protein (default: the genes, or all of an h5mu)",
    )
    add("--metadata", type=_path, metavar="CSV", help="more columns, with one row per sample or per cell")
    add("--backed", action="store_true", help="stream one h5ad or zarr from disk")
    add("--attach-to", type=_path, metavar="H5AD", help="fit this file's cells, with INPUT's layers added")
    add("--replace-layers", action="store_true", help="with --attach-to: even if it has such layers")


def _add_training_options(add: Callable[..., object]) -> None:
    add(
        "--model",
        type=str.lower,
        choices=("deltatopic", "balsam", "noisytopic"),
        help="default: deltatopic if there are spliced and unspliced layers, else balsam",
    )
    add("--n-topics", type=_at_least(1), metavar="N", help="default: from the data")
    for kind in ("categorical", "continuous"):
        add(
            f"--{kind}-covariate-keys",
            nargs="+",
            metavar="COLUMN",
            help="keep their effects out of the topics",
        )
    add("--max-epochs", type=_at_least(1), metavar="N", help="default: until convergence")
    add("--batch-size", type=_at_least(1), metavar="N", help="cells per step (default: from the data)")
    add("--checkpoint-dir", type=_path, metavar="DIR", help="resume from here if the same command was killed")


def _add_model_options(add: Callable[..., object]) -> None:
    add("--layer", metavar="NAME", help="raw counts for balsam or noisytopic (default: counts, else X)")
    add("--spliced-layer", metavar="NAME", help="for deltatopic (default: spliced)")
    add("--unspliced-layer", metavar="NAME", help="for deltatopic (default: unspliced)")
    add("--batch-key", metavar="COLUMN", help="give each batch its own gene offsets")
    add(
        "--accelerator", choices=("auto", "cpu", "gpu"), default="auto", help="default: a GPU if there is one"
    )


def _add_result_options(add: Callable[..., object]) -> None:
    add("--groupby", metavar="COLUMN", help="cell types for the plot and report (default: the samples)")
    add("--gene-sets", type=_path, metavar="FILE", help="a GMT or JSON file of sets to test in every topic")
    add("--gene-symbols", metavar="COLUMN", help="the var column of symbols (default: one with a usual name)")
    add("--condition-key", metavar="COLUMN", help="test each topic between these, with samples as replicates")
    add(
        "--covariates",
        nargs="+",
        metavar="COLUMN",
        help="allow for these in that test; a donor pairs samples",
    )
    add("--reference", metavar="LEVEL", help="the condition to compare with (default: the first)")
    add("--fdr", type=_rate, default=0.05, help="false discovery rate of the tables (default: 0.05)")
