"""Shuffled minibatches, from memory, a device or disk, in one process or several."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from scvi.dataloaders import DataSplitter

from ..data import Cells, Minibatch, Rows

_BUFFER_CELLS = 16_384
_MOST_CELLS_AN_EPOCH = 2 * _BUFFER_CELLS
_RUN_CELLS, _CELLS_AT_ONCE = 128, 2048
_SHARE_OF_FREE_DEVICE_MEMORY = 0.5
_MOST_COPIED_VALUES = 2**27
"""A gigabyte. Larger counts that the kernels can't read in place, such as integers, are converted step by step."""


class Minibatches:
    """One process's minibatches of `rows`. The order depends only on the seed and the trainer's epoch.

    Cells come in buffers, each shuffled on its own. Data in memory (`resident`) is one buffer. From disk, a
    buffer is made of short runs of cells from all over the file, so a sorted file mixes like a shuffled one.
    With `short_epochs` any data comes in small buffers, and an epoch is the next of them.
    """

    def __init__(
        self,
        cells: Cells,
        resident: Minibatch | Cells | None,
        rows: Rows,
        batch_size: int,
        seed: int,
        trainer: Trainer,
        *,
        short_epochs: bool = False,
    ) -> None:
        self._cells, self._resident, self._seed, self._trainer = cells, resident, seed, trainer
        self._rows = np.sort(rows)
        n_processes = trainer.world_size
        whole = resident is not None and not short_epochs
        buffer_cells = len(rows) if whole else max(_BUFFER_CELLS, 4 * batch_size)
        self._n_buffers = -(-len(rows) // (n_processes * buffer_cells))
        # Every process must take the same number of steps, each with at least one cell.
        share = len(rows) // (self._n_buffers * n_processes)
        if share == 0:
            raise ValueError(
                f"{len(rows)} cells can't be shared among {n_processes} processes. Use fewer devices."
            )
        self._steps_a_buffer = -(-share // batch_size)
        self._epochs_a_pass = self._n_buffers if short_epochs else 1

    def __len__(self) -> int:
        return self._n_buffers // self._epochs_a_pass * self._steps_a_buffer

    def __iter__(self) -> Iterator[Minibatch]:
        n_passes, part = divmod(self._trainer.current_epoch, self._epochs_a_pass)
        rng = np.random.default_rng([self._seed, n_passes])
        order = rng.permutation(self._rows) if self._resident is not None else self._runs_in_strata(rng)
        shares = np.array_split(order, self._n_buffers * self._trainer.world_size)
        for rows in shares[self._trainer.global_rank :: self._trainer.world_size][
            part :: self._epochs_a_pass
        ]:
            yield from self._from_buffer(rows, rng)

    def _from_buffer(self, rows: Rows, rng: np.random.Generator) -> Iterator[Minibatch]:
        buffer = self._resident
        if buffer is None:
            buffer, rows = self._cells.read(np.sort(rows)), rng.permutation(len(rows))
        for minibatch in np.array_split(rows, self._steps_a_buffer):
            yield buffer.read(minibatch) if isinstance(buffer, Cells) else buffer.take(minibatch)

    def _runs_in_strata(self, rng: np.random.Generator) -> Rows:
        """The rows, ordered so that each share gets one run from every stretch of the file."""
        n_shares = self._n_buffers * self._trainer.world_size
        runs = (np.arange(len(self._rows)) + rng.integers(_RUN_CELLS)) // _RUN_CELLS
        n_strata = runs[-1] // n_shares + 1
        share_of_run = rng.permuted(np.tile(np.arange(n_shares), (n_strata, 1)), axis=1).ravel()
        return self._rows[np.argsort(share_of_run[runs], kind="stable")]


class TopicSplitter(DataSplitter):
    """scvi's split, seeded so that every process draws the same one, with minibatches that stay sparse.

    A run that goes `to_convergence` on many cells has short epochs, since it may need less than one pass.
    """

    def __init__(
        self,
        adata_manager: Any,
        cells: Cells,
        *,
        batch_size: int | None,
        seed: int,
        to_convergence: bool = False,
        **kwargs: Any,
    ) -> None:
        # Minibatches are of even size, so scvi's care for a short last one is switched off.
        super().__init__(adata_manager, **{**kwargs, "drop_last": True})
        self.cells, self.seed, self.batch_size = cells, seed, batch_size
        self._resident: Minibatch | None = None
        self._to_convergence = to_convergence
        self.setup()
        self.short_epochs = (
            to_convergence and len(self.train_idx) > _MOST_CELLS_AN_EPOCH and not len(self.val_idx)
        )

    def setup(self, stage: str | None = None) -> None:
        """Assign the cells to training, validation and test."""
        if self.external_indexing is not None:
            parts = [*self.external_indexing, None, None][:3]
            split = [np.asarray([] if part is None else part, dtype=np.int64) for part in parts]
            self.train_idx, self.val_idx, self.test_idx = split
            return
        rows = np.arange(len(self.cells))
        if self.shuffle_set_split:
            rows = np.random.default_rng(self.seed).permutation(rows)
        split = [np.sort(part) for part in np.split(rows, [self.n_val, self.n_val + self.n_train])]
        self.val_idx, self.train_idx, self.test_idx = split

    def train_dataloader(self) -> Minibatches:
        """The training cells."""
        return self._minibatches(self.train_idx)

    def val_dataloader(self) -> Minibatches | list[Minibatch]:
        """The validation cells, if any."""
        return self._minibatches(self.val_idx) if len(self.val_idx) else []

    def transfer_batch_to_device(
        self, batch: Minibatch, device: torch.device, dataloader_idx: int
    ) -> Minibatch:
        """Move a minibatch, unless it was gathered on the device."""
        return batch.to(device)

    def on_after_batch_transfer(self, batch: Minibatch, dataloader_idx: int) -> Minibatch:
        """Leave it sparse."""
        return batch

    def release(self) -> None:
        """Drop the copy of the counts, which the model's trainer would otherwise keep alive."""
        if self._resident is not None:
            self._resident.counts.clear()
        self._resident = None

    def _minibatches(self, rows: Rows) -> Minibatches:
        device = self.trainer.strategy.root_device
        in_place = device.type == "cpu" and self._resident is None and _is_costly_to_copy(self.cells)
        if self._resident is None and not self.cells.on_disk and not in_place:
            self._resident = _on_device_if_it_fits(self.cells.read(), device)
            if not self.short_epochs:
                self._resident.features = self._features(self._resident, device)
        default = default_batch_size(len(self.train_idx), device, self._to_convergence)
        size = self.batch_size or -(-default // self.trainer.world_size)
        resident = self.cells if in_place else self._resident
        return Minibatches(
            self.cells, resident, rows, size, self.seed, self.trainer, short_epochs=self.short_epochs
        )

    def _features(self, cells: Minibatch, device: torch.device) -> torch.Tensor | None:
        """Training never changes them, so they are worked out once."""
        module = self.trainer.lightning_module.module
        if not module.amortised or self.trainer.precision != "32-true":
            return None
        chunks = np.array_split(np.arange(len(cells)), -(-len(cells) // _CELLS_AT_ONCE))
        return torch.cat(
            [module.encoder.features(cells.take(rows).to(device)).to(cells.batch.device) for rows in chunks]
        )


def default_batch_size(n_cells: int, device: torch.device, to_convergence: bool = True) -> int:
    """A dozen steps an epoch, within the sizes at which a step's fixed cost is small and its noise useful.

    Convergence takes a number of steps, whereas a set number of passes ends sooner in larger ones.
    """
    largest = (4096 if device.type == "cuda" else 1024) * (1 if to_convergence else 2)
    return int(np.clip(-(-n_cells // 12), 128, largest))


def _is_costly_to_copy(cells: Cells) -> bool:
    """Whether reading all cells from memory would copy many values. Two readings share those that aren't copied."""
    if cells.on_disk:
        return False
    rows = np.arange(min(len(cells), _RUN_CELLS))
    copied = sum(
        len(one.values)
        for one, other in zip(*(cells.read(rows).counts.values() for _ in range(2)), strict=True)
        if one.values.data_ptr() != other.values.data_ptr() or one.genes.data_ptr() != other.genes.data_ptr()
    )
    return copied * len(cells) > _MOST_COPIED_VALUES * len(rows)


def _on_device_if_it_fits(cells: Minibatch, device: torch.device) -> Minibatch:
    if device.type != "cuda":
        return cells
    n_bytes = sum(counts.genes.nbytes + counts.values.nbytes for counts in cells.counts.values())
    fits = n_bytes < _SHARE_OF_FREE_DEVICE_MEMORY * torch.cuda.mem_get_info(device)[0]
    return cells.to(device) if fits else cells
