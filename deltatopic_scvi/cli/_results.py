"""Training a model and writing its results, for every command."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from anndata import AnnData

from .. import report
from .._checks import stopped_by_ctrl_c
from .._genes import SYMBOL_COLUMNS
from .._keys import SAMPLE
from ..model import TopicModel
from . import _folder

_SLOTS = ("obsm", "varm", "obsp", "varp", "uns")


def contents(adata: AnnData, options: Namespace) -> dict[str, Any]:
    """The report's arguments, checked now so that none fails after training."""
    sample_key = options.sample_key or SAMPLE
    several = len(options.inputs) > 1 and sample_key in adata.obs
    chosen = {
        "groupby": options.groupby or (sample_key if several else None),
        "gene_sets": options.gene_sets,
    }
    if options.gene_symbols is None and (column := _symbol_column(adata)):
        with suppress(ValueError):  # the gene sets may use the ids, and any other fault shows again below
            report.check_options(adata, gene_symbols=column, **chosen)
            return chosen | {"gene_symbols": column, "fdr": options.fdr}
    report.check_options(adata, gene_symbols=options.gene_symbols, **chosen)
    return chosen | {"gene_symbols": options.gene_symbols, "fdr": options.fdr}


def _symbol_column(adata: AnnData) -> str | None:
    """The column of symbols, if the genes are not named by them."""
    column = next((name for name in SYMBOL_COLUMNS if name in adata.var), None)
    return column if column and adata.var_names.isin(adata.var[column]).mean() < 0.5 else None


@contextmanager
def folder(adata: AnnData, options: Namespace) -> Iterator[Path]:
    """A place to write the results, which has shown that it can take the data's annotations."""
    with _folder.staged(options.out, overwrite=options.overwrite) as stage:
        try:
            annotations_of(adata).write_h5ad(stage / _folder.ANNOTATED)
        except (TypeError, ValueError, RuntimeError) as error:
            cause = " ".join([str(error), *getattr(error, "__notes__", ())])
            raise ValueError(
                f"The input's annotations can't be saved as h5ad, so mend or remove this one: {cause}"
            ) from error
        (stage / _folder.ANNOTATED).unlink()
        yield stage
    print(f"The results are in {options.out}. Start with {options.out / _folder.REPORT}.")


def train(model: TopicModel, stage: Path, **training: Any) -> None:
    """Train and save. After an interruption the model is saved too, and the command fails."""
    if training.get("accelerator") == "gpu" and not torch.cuda.is_available():
        raise ValueError("There is no CUDA GPU here. Pass --accelerator cpu.")
    with stopped_by_ctrl_c(model):
        model.train(**training)
        model.save(stage / _folder.MODEL)


def write_data(adata: AnnData, stage: Path, *, keep_counts: bool = True) -> None:
    """Write the annotated data."""
    (adata if keep_counts else annotations_of(adata)).write_h5ad(stage / _folder.ANNOTATED)


def write_report(model: TopicModel, adata: AnnData, stage: Path, **contents: Any) -> None:
    """Write the tables, the plot and the page."""
    page = report.Report(model, adata, **contents)
    for name, table in page.gene_tables.items():
        report.write_csv(table, stage / _folder.gene_table_name(name))
    sheets = dict(page.gene_tables)
    if page.enrichment is not None:
        sheets["enrichment"] = page.enrichment
        report.write_csv(page.enrichment, stage / _folder.ENRICHMENT)
    report.write_workbook(sheets, stage / _folder.WORKBOOK)
    (stage / _folder.STRUCTURE).write_bytes(page.structure_png)
    (stage / _folder.REPORT).write_text(page.html(), encoding="utf-8")


def annotations_of(adata: AnnData, **matrices: Any) -> AnnData:
    """The data's annotations, around other matrices or none."""
    slots = {slot: dict(getattr(adata, slot)) for slot in _SLOTS}
    return AnnData(obs=adata.obs.copy(), var=adata.var.copy(), **slots, **matrices)
