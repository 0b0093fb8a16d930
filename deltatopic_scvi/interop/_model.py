"""The part of a model's public API that this package relies on."""

from collections.abc import Callable
from typing import Any, Protocol

import pandas as pd
import torch
from numpy.typing import NDArray

from ..data import Cells, Data, Minibatch, Registration
from ..module import TopicModule


class Model(Protocol):
    """See `TopicModel`. Its getters, and what it inherits from scvi, come through `__getattr__`."""

    module: TopicModule

    @property
    def registration(self) -> Registration: ...
    def data(self, adata: Data | None = None) -> Data: ...
    def read(self, adata: Data | None = None) -> Cells: ...
    def map_cells(
        self,
        compute: Callable[[Minibatch], torch.Tensor],
        adata: Any,
        indices: Any,
        batch_size: int | None,
        *,
        dense: bool = True,
    ) -> tuple[NDArray, pd.Index]: ...
    def __getattr__(self, name: str) -> Any: ...
