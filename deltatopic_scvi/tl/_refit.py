"""What the tools that fit many models share."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from anndata import AnnData


def check_model_class(adata: AnnData, model_class: type) -> None:
    """Raise unless these are data and a class of model, in that order."""
    if not (hasattr(adata, "obs") and isinstance(model_class, type) and hasattr(model_class, "train")):
        raise TypeError(
            "Pass an AnnData and then a model's class, as in `(adata, DeltaTopic)`, not a "
            f"{type(adata).__name__} and a {type(model_class).__name__}."
        )


def as_seeds(seeds: int | Iterable[int], at_least: int) -> list[int]:
    """The seeds themselves, given them or their number."""
    listed = list(seeds) if isinstance(seeds, Iterable) else list(range(seeds))
    if len(set(listed)) < max(len(listed), at_least) or not all(
        isinstance(seed, Integral) and seed >= 0 for seed in listed
    ):
        raise ValueError(
            f"`seeds` must be a number of fits, at least {at_least}, or that many different whole numbers "
            f"from 0 up, not {seeds!r}."
        )
    return listed


def training_arguments(train_kwargs: Mapping[str, Any] | None, *reserved: str) -> dict[str, Any]:
    """The user's arguments for `train`, without a progress bar for each fit."""
    if taken := sorted({"seed", "checkpoint_dir", *reserved}.intersection(train_kwargs or {})):
        raise ValueError(
            f"`train_kwargs` can't set {taken}, which would have to differ between fits or is set here."
        )
    return {"enable_progress_bar": False, **(train_kwargs or {})}
