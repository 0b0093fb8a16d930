"""Training a model and writing its results, for every command."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData

from .. import report
from .._checks import require_column, stopped_by_ctrl_c
from .._genes import SYMBOL_COLUMNS
from .._keys import GENE_SYMBOL, SAMPLE
from ..model import TopicModel
from . import _folder
from ._data import given

_SLOTS = ("obsm", "varm", "obsp", "varp", "uns")
_NAMED_BY_SYMBOL = 0.5  # not all, since repeated symbols get a suffix


def contents(adata: AnnData, options: Namespace) -> dict[str, Any]:
    """The report's arguments, checked now so that none fails after training."""
    sample_key = options.sample_key or SAMPLE
    several = len(options.inputs) > 1 and sample_key in adata.obs
    chosen = {
        "groupby": options.groupby or (sample_key if several else None),
        "gene_sets": options.gene_sets,
        **given(options, "condition_key", "covariates", "reference"),
    }
    if options.condition_key is None and (options.covariates or options.reference):
        raise ValueError("--covariates and --reference apply only with --condition-key.")
    if options.condition_key is not None and sample_key not in adata.obs:
        raise ValueError(
            f"Samples are the replicates of a condition, but the data has no column {sample_key!r}. Name theirs with "
            "--sample-key."
        )
    if options.condition_key is not None or (options.sample_key and sample_key in adata.obs):
        chosen["sample_key"] = sample_key
    if options.reference is not None:  # a level may be a number
        levels = require_column(adata.obs, options.condition_key, "obs").unique()
        chosen["reference"] = next(
            (level for level in levels if str(level) == options.reference), options.reference
        )
    if options.gene_symbols is None and (column := _symbol_column(adata)):
        with suppress(ValueError):  # the gene sets may use the ids, and any other fault shows again below
            report.check_options(adata, gene_symbols=column, **chosen)
            return chosen | {"gene_symbols": column, "fdr": options.fdr}
    report.check_options(adata, gene_symbols=options.gene_symbols, **chosen)
    return chosen | {"gene_symbols": options.gene_symbols, "fdr": options.fdr}


def _symbol_column(adata: AnnData) -> str | None:
    """The column of symbols, if the genes are not named by them."""
    column = next((name for name in SYMBOL_COLUMNS if name in adata.var), None)
    return column if column and adata.var_names.isin(adata.var[column]).mean() < _NAMED_BY_SYMBOL else None


@contextmanager
def folder(data: AnnData | MuData, options: Namespace) -> Iterator[Path]:
    """A place to write the results, which has shown that it can take the data's annotations."""
    with _folder.staged(options.out, overwrite=options.overwrite) as stage:
        try:
            trial = write_data(data, stage, keep_counts=False)
        except (TypeError, ValueError, RuntimeError) as error:
            cause = " ".join([str(error), *getattr(error, "__notes__", ())])
            raise ValueError(
                f"The input's annotations can't be saved as h5ad, so mend or remove this one: {cause}"
            ) from error
        trial.unlink()
        yield stage
    print(f"The results are in {options.out}. Start with {options.out / _folder.REPORT}.")


def train(model: TopicModel, stage: Path, **training: Any) -> None:
    """Train and save. After an interruption the model is saved too, and the command fails."""
    if training.get("accelerator") == "gpu" and not torch.cuda.is_available():
        raise ValueError("There is no CUDA GPU here. Pass --accelerator cpu.")
    with stopped_by_ctrl_c(model):
        model.train(**training)
        model.save(stage / _folder.MODEL)


def write_data(data: AnnData | MuData, stage: Path, *, keep_counts: bool = True) -> Path:
    """Write the annotated data, and return its path."""
    if isinstance(data, AnnData):
        (data if keep_counts else annotations_of(data)).write_h5ad(stage / _folder.ANNOTATED)
        return stage / _folder.ANNOTATED
    with warnings.catch_warnings():  # mudata's notices about its own future, and features that share a name
        warnings.filterwarnings("ignore", module="mudata")
        if not keep_counts:
            whole, data = data, MuData({name: annotations_of(part) for name, part in data.mod.items()})
            data.obs, data.uns = whole.obs.copy(), dict(whole.uns)
            data.obsm.update(whole.obsm)
        data.write(stage / _folder.ANNOTATED_MUDATA)
    return stage / _folder.ANNOTATED_MUDATA


def write_report(model: TopicModel, adata: AnnData, stage: Path, **contents: Any) -> None:
    """Write the tables, the plot and the page."""
    page = report.Report(model, adata, **contents)
    for name, table in page.gene_tables.items():
        if not model.genes.isin(adata.var_names).all():
            _add_models_symbols(table, model)
        report.write_csv(table, stage / _folder.gene_table_name(name))
    tables = {_folder.ENRICHMENT: page.enrichment, _folder.USAGE: page.usage}
    tables[_folder.FEATURES] = _other_features(page.feature_tables)
    tables = {name: table for name, table in tables.items() if table is not None}
    for name, table in tables.items():
        report.write_csv(table, stage / name)
    sheets = page.gene_tables | {Path(name).stem: table for name, table in tables.items()}
    report.write_workbook(sheets, stage / _folder.WORKBOOK)
    (stage / _folder.STRUCTURE).write_bytes(page.structure_png)
    (stage / _folder.REPORT).write_text(page.html(), encoding="utf-8")


def _add_models_symbols(table: pd.DataFrame, model: TopicModel) -> None:
    """A reference's genes may be ids that the new data doesn't have, but it remembers their symbols."""
    symbols = model.registration.features().get(GENE_SYMBOL)
    if symbols is not None and model.genes.isin(symbols).mean() < _NAMED_BY_SYMBOL:
        symbols = symbols[(symbols != "") & ~symbols.index.duplicated()]
        table.drop(columns="symbol", errors="ignore", inplace=True)
        table.insert(2, "symbol", table["gene"].map(symbols).fillna(table["gene"]))


def _other_features(tables: dict[str, pd.DataFrame]) -> pd.DataFrame | None:
    """The discoveries among proteins, peaks and whatever else was fitted with the genes."""
    if not tables:
        return None
    return (
        pd.concat(tables, names=["modality", None]).reset_index(level=0).rename(columns={"gene": "feature"})
    )


def annotations_of(adata: AnnData, **matrices: Any) -> AnnData:
    """The data's annotations, around other matrices or none."""
    slots = {slot: dict(getattr(adata, slot)) for slot in _SLOTS}
    return AnnData(obs=adata.obs.copy(), var=adata.var.copy(), **slots, **matrices)
