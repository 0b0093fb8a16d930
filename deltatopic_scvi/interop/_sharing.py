"""A model for other people: as a folder for `scvi.hub`, and as a report."""

import json
import os
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from .._checks import require_count, require_new, require_positive
from .._files import replacing
from .._gene_sets import GeneSets
from .._inputs import embedding_key
from .._keys import TOPICS, layer_names
from ..data import Data
from ..report import Report, check_options, settings_of
from ._model import Model

if TYPE_CHECKING:
    from scvi.hub import HubModel

_PACKAGE = "deltatopic_scvi"
_HUB_FILES = ("README.md", "_scvi_required_metadata.json")

_CARD = """\
---
{metadata}
---

# {name}

{description}

A topic model for single-cell RNA counts, made with deltatopic-scvi {version}.
It has {n_topics} topics over {n_genes} genes.

## Use

Install `deltatopic-scvi` and download this folder. Loading it like this runs no code from it:

```python
from deltatopic_scvi import {name}

model = {name}.load("path/to/folder")
loadings = model.get_loadings({component})
proportions = model.get_latent_representation(adata)  # raw counts; genes are matched by name
```

{data}

## Settings

```json
{settings}
```
"""


def save_for_hub(
    self: Model,
    dir_path: str | os.PathLike,
    *,
    description: str = "",
    license_info: str = "unknown",
    save_anndata: bool = False,
    overwrite: bool = False,
) -> "HubModel":
    """Save the model with a card and metadata for `scvi.hub`, whose card helper knows only scvi's models.

    Nothing is uploaded. It needs the packages `huggingface_hub` and `requests`.

    Parameters
    ----------
    dir_path
        The folder, which is created.
    description
        Markdown for the card: the tissue, the study and whom to cite.
    license_info
        A licence as Hugging Face names them, such as `"cc-by-4.0"`.
    save_anndata, overwrite
        As in `save`.

    Returns
    -------
    scvi's handle on the folder.
    """
    try:
        from huggingface_hub import ModelCard, ModelCardData
        from scvi.hub import HubMetadata, HubModel
    except ImportError as error:
        raise ImportError("`scvi.hub` needs more: pip install huggingface_hub requests") from error
    self.require_trained()
    folder, name = Path(dir_path).expanduser(), type(self).__name__
    for file in _HUB_FILES:
        require_new(folder / file, overwrite)
    versions = {"scvi_version": version("scvi-tools"), "anndata_version": version("anndata")}
    tags = ["biology", "single-cell", *(f"{k}:{v}" for k, v in ({"model_cls_name": name} | versions).items())]
    components = self.components
    card = _CARD.format(
        metadata=ModelCardData(license=license_info, library_name="scvi-tools", tags=tags).to_yaml(),
        name=name,
        description=description,
        version=version("deltatopic-scvi"),
        n_topics=self.n_topics,
        n_genes=len(self.genes),
        component=json.dumps(components[0]) if len(components) > 1 else "",
        data=f"The training data is {'in `adata.h5ad`' if save_anndata else 'not included'}.",
        settings=json.dumps(settings_of(self), indent=2, default=str),
    )
    self.save(folder, overwrite=overwrite, save_anndata=save_anndata)
    metadata = HubMetadata(model_cls_name=name, model_parent_module=_PACKAGE, **versions)
    hub_model = HubModel(str(folder), metadata=metadata, model_card=ModelCard(card))
    hub_model.save(overwrite=True)
    return hub_model


def write_report(
    self: Model,
    path: str | os.PathLike,
    adata: Data | None = None,
    *,
    groupby: str | None = None,
    gene_sets: GeneSets | None = None,
    gene_symbols: str | None = None,
    condition_key: str | None = None,
    sample_key: str | None = None,
    covariates: str | Sequence[str] = (),
    reference: Any = None,
    fdr: float = 0.05,
    n_genes: int = 10,
    title: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write one offline HTML page with each topic's cells and genes.

    Parameters
    ----------
    path
        The file. Its folder is created.
    adata
        The cells to describe, by default the model's own. It isn't changed.
    groupby
        A column of `obs` with cell types or samples.
    gene_sets
        Sets to test in each topic, in any form that `dt.tl.gsea` takes.
    gene_symbols
        A column of `var` with the names to show and to match gene sets by, if genes are named by id.
    condition_key, sample_key, covariates, reference
        As in `dt.tl.differential_usage`, whose results the page then shows.
    fdr
        The false discovery rate of the genes and gene sets that are listed.
    n_genes
        How many raised genes to list for each topic, with half as many lowered ones.
    title
        The page's heading.
    overwrite
        Whether to replace the file if it exists.

    Returns
    -------
    The file's path.
    """
    self.require_trained()
    require_positive("fdr", fdr, at_most=1)
    require_count("n_genes", n_genes)
    path, adata = Path(path).expanduser(), self.data(adata)
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file, such as {path / 'report.html'}.")
    require_new(path, overwrite)
    annotated = _annotated_copy(self, adata)
    study = {
        "condition_key": condition_key,
        "sample_key": sample_key,
        "covariates": covariates,
        "reference": reference,
    }
    check_options(annotated, groupby, gene_symbols, **study)
    page = Report(
        self, annotated, groupby=groupby, gene_sets=gene_sets, gene_symbols=gene_symbols, fdr=fdr, **study
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(page.html(title=title, n_genes=n_genes), encoding="utf-8")
    return path


def _annotated_copy(model: Model, data: Data) -> AnnData:
    """The main modality with the model's results. It shares its counts with `data`, which isn't changed."""

    def shallow(adata: AnnData) -> AnnData:
        layers = {name: adata.layers[name] for name in layer_names(adata)}
        raw = None if adata.raw is None else {"X": adata.raw.X, "var": adata.raw.var}
        return AnnData(
            adata.X,
            obs=_without_topics(adata),
            var=adata.var.copy(),
            obsm=dict(adata.obsm),
            layers=layers,
            raw=raw,
        )

    if isinstance(data, AnnData):
        model.annotate(copy := shallow(data))
        return copy
    with warnings.catch_warnings():  # mudata gave the user its notices when `data` was made
        warnings.filterwarnings("ignore", module="mudata")
        copy = MuData({name: shallow(part) for name, part in data.mod.items()})
    copy.obs = _without_topics(data).loc[copy.obs_names]
    model.annotate(copy)
    main = copy.mod[model.modalities[0]]
    main.obs = main.obs.join(data.obs.drop(columns=main.obs.columns, errors="ignore"))
    if embedding_key(main, None) is None and (key := embedding_key(data, None)) is not None:
        main.obsm[key] = np.asarray(data.obsm[key])[data.obs_names.get_indexer(main.obs_names)]
    return main


def _without_topics(data: Data) -> pd.DataFrame:
    """A copy of `obs`, less the columns of proportions that `annotate` wrote."""
    return data.obs.drop(columns=list(data.uns.get(TOPICS, {}).get("columns", [])), errors="ignore")
