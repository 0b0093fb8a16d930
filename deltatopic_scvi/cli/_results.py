"""Training a model and writing its results, for both commands."""

from pathlib import Path
from typing import Any

import torch
from anndata import AnnData

from .. import report
from ..model import TopicModel
from ..tl._refit import stopped_by_ctrl_c
from . import _folder


def train_and_write(
    model: TopicModel,
    out: Path,
    *,
    overwrite: bool,
    groupby: str | None,
    gene_sets: Path | None = None,
    gene_symbols: str | None = None,
    fdr: float = 0.05,
    keep_counts: bool = True,
    **training: Any,
) -> None:
    """Check what could fail after training, then train and fill the folder."""
    if training.get("accelerator") == "gpu" and not torch.cuda.is_available():
        raise ValueError("There is no CUDA GPU here. Pass --accelerator cpu.")
    adata = model.adata
    report.check_options(adata, groupby, gene_symbols, gene_sets)
    with _folder.staged(out, overwrite=overwrite) as stage:
        with stopped_by_ctrl_c(model):
            model.train(**training)
            model.save(stage / _folder.MODEL)
        model.annotate()
        (adata if keep_counts else _without_counts(adata)).write_h5ad(stage / _folder.ANNOTATED)
        page = report.Report(
            model, adata, groupby=groupby, gene_sets=gene_sets, gene_symbols=gene_symbols, fdr=fdr
        )
        for name, table in page.gene_tables.items():
            report.write_csv(table, stage / _folder.gene_table_name(name))
        sheets = dict(page.gene_tables)
        if page.enrichment is not None:
            sheets["enrichment"] = page.enrichment
            report.write_csv(page.enrichment, stage / _folder.ENRICHMENT)
        report.write_workbook(sheets, stage / _folder.WORKBOOK)
        (stage / _folder.STRUCTURE).write_bytes(page.structure_png)
        (stage / _folder.REPORT).write_text(page.html(), encoding="utf-8")
    print(f"The results are in {out}. Start with {out / _folder.REPORT}.")


def _without_counts(adata: AnnData) -> AnnData:
    slots = ("obsm", "varm", "obsp", "varp", "uns")
    return AnnData(obs=adata.obs, var=adata.var, **{slot: dict(getattr(adata, slot)) for slot in slots})
