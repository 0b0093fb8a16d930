"""`--metadata`: a table that says more about each sample or each cell."""

import csv
from pathlib import Path

import pandas as pd

from .._checks import some


def add_metadata(obs: pd.DataFrame, path: Path, sample_key: str) -> None:
    """Add the table's columns to `obs`. One of them must name every cell, or every sample."""
    table = _read(path)
    keys = {
        "cells": obs.index,
        "samples": pd.Index(obs[sample_key].astype(str)) if sample_key in obs else None,
    }
    candidates = {kind: names for kind, names in keys.items() if names is not None}
    share, kind, column = max(
        (
            (names.isin(table[column]).mean(), kind, column)
            for kind, names in candidates.items()
            for column in table
        ),
        key=lambda match: match[0],
    )
    if share == 0:
        wanted = " or ".join(f"the {kind} ({some(names.unique(), 3)})" for kind, names in candidates.items())
        raise ValueError(f"No column of {path} names {wanted}. Its columns are {some(table.columns)}.")
    names = candidates[kind]
    table = table.set_index(column)
    if share < 1:
        raise ValueError(f"{path} lacks the {kind} {some(names.difference(table.index))}. Add them.")
    if len(repeated := table.index[table.index.duplicated() & table.index.isin(names)]):
        raise ValueError(f"{path} lists the {kind} {some(repeated)} more than once. Keep one row of each.")
    table = table[table.index.isin(names)].reindex(names)
    for name, values in table.items():
        if name in obs and list(obs[name].astype(str)) != list(values):
            raise ValueError(
                f"The data already has another column {name!r}. Rename it in {path}, or remove it."
            )
        numbers = pd.to_numeric(values, errors="coerce")
        obs[name] = numbers.array if numbers.count() == values.count() else pd.Categorical(values)


def _read(path: Path) -> pd.DataFrame:
    try:
        table = pd.read_csv(
            path,
            sep=None,
            engine="python",
            dtype=str,
            encoding="utf-8-sig",
            keep_default_na=False,  # "None" is a treatment
            na_values=["", "NA"],
        )
    except (ValueError, csv.Error, EOFError) as error:
        raise ValueError(
            f"Cannot read {path}: {error}. Save it as a UTF-8 CSV, with its header on top."
        ) from error
    if not isinstance(table.index, pd.RangeIndex):  # R's header has no field for the names
        table = table.reset_index()
    table = table.dropna(how="all").dropna(how="all", axis=1)
    if table.empty:
        raise ValueError(f"{path} has no rows under its header.")
    return table.rename(columns=lambda name: str(name).strip()).apply(
        lambda column: column.astype(object).str.strip()
    )
