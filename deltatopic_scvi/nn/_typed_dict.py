"""A `ModuleDict` whose items have a type."""

from collections.abc import ItemsView, ValuesView
from typing import TYPE_CHECKING, Generic, TypeVar

from torch import nn

Part = TypeVar("Part", bound=nn.Module)


class TypedModuleDict(nn.ModuleDict, Generic[Part]):
    """Submodules of one kind, by name."""

    if TYPE_CHECKING:

        def __getitem__(self, name: str) -> Part: ...
        def items(self) -> ItemsView[str, Part]: ...
        def values(self) -> ValuesView[Part]: ...
