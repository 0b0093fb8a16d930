"""The inference, generative pass and loss that every model shares."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, cast

import numpy as np
import torch
from scvi.module.base import BaseModuleClass, LossOutput
from torch.nn.functional import one_hot

from ..data import Minibatch
from ..kernels import to_device
from ..nn import (
    DECODERS,
    Decoder,
    Encoder,
    NoisyDecoder,
    Pace,
    Spec,
    TypedModuleDict,
    Weights,
    proportion_prior,
)
from ._anchors import toward_anchors
from ._refine import by_descent, by_quadratics, curvature

_LARGEST_FIRST_VARIANCE = 4.0
"""The encoder's variances scale the first step of refinement, which must not overshoot."""
_MOST_TOPICS_FOR_QUADRATICS, _FLOATS_OF_QUADRATICS = 128, 2**23
"""With more topics, a cell's topics x topics curvature costs more than the passes that it saves."""
_PRIOR_RATE = 3.0


class TopicModule(BaseModuleClass):
    """An encoder, a prior on proportions and a decoder per modality, built from a spec.

    It holds only the topics that are in use, and `pad` spreads them over the columns of the results. Loading
    a state dict brings its number of topics along.
    """

    columns: torch.Tensor
    """Each topic's column in the results."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, self.layers, self.n_batches = spec, tuple(spec.n_features), spec.n_batches
        self.amortised = spec.membership == "mixed"
        self._modality_of = {layer: name for name, part in spec.modalities.items() for layer in part.design}
        self.register_buffer("columns", torch.arange(0))
        self.resize(spec.n_topics or max(spec.n_seeded, 1))
        self.seed(0)
        self.register_load_state_dict_pre_hook(_resize_to_state)

    def resize(self, n_topics: int, columns: Sequence[int] | None = None, width: int | None = None) -> None:
        """Build every part afresh for `n_topics`, which take the first `columns` of the results unless told others.

        Seeded topics own the first columns, so leaving one of those out leaves that seed empty.
        """
        device, places = (
            self.columns.device,
            torch.arange(n_topics) if columns is None else torch.as_tensor(columns),
        )
        self.encoder = Encoder(self.spec, n_topics, width)
        if not self.amortised:
            self.encoder.requires_grad_(False)
        self.prior = proportion_prior(self.spec, n_topics)
        self.decoders = TypedModuleDict[Decoder](
            {
                name: DECODERS[part.likelihood](part, self.spec, places)
                for name, part in self.spec.modalities.items()
            }
        )
        self.columns = places
        self.to(device).train(self.training)

    def select_topics(self, order: Sequence[int], columns: Sequence[int] | None = None) -> None:
        """Keep these topics, with their weights, in this order. `columns` are as in `resize`."""
        state, kept = self.state_dict(), torch.as_tensor(order, device=self.columns.device)
        for prefix, part in self.named_modules():
            for name, axes in getattr(part, "topic_axes", {}).items():
                for axis in axes if (key := f"{prefix}.{name}") in state else ():
                    # An axis may go through the topics more than once, as the encoder's means and deviations do.
                    blocks = state[key].unflatten(axis, (-1, self.n_topics))
                    state[key] = blocks.index_select(axis + 1, kept).flatten(axis, axis + 1)
        state["columns"] = torch.arange(len(kept)) if columns is None else torch.as_tensor(columns)
        self.load_state_dict(state)

    @property
    def n_topics(self) -> int:
        """The number of topics that the module holds."""
        return len(self.columns)

    @property
    def n_columns(self) -> int:
        """The number of topics in the results, the empty ones included."""
        return self.spec.n_topics or max(int(self.columns.max()) + 1, self.spec.n_seeded)

    @property
    def pace(self) -> Pace:
        """That of the first modality's likelihood."""
        return next(iter(self.decoders.values())).pace

    def pad(self, by_topic: torch.Tensor) -> torch.Tensor:
        """Spread the last axis over the columns of the results, with exact zeros for the empty topics."""
        padded = by_topic.new_zeros(*by_topic.shape[:-1], self.n_columns)
        padded[..., self.columns.to(by_topic.device)] = by_topic
        return padded

    def typical_mixtures(self) -> torch.Tensor:
        """Topics x topics: a pure cell of each type, and for each program the average type with it fully on."""
        is_program = self.prior.is_program.to(self.encoder.batch_shifts)
        average = (1 - is_program) / (1 - is_program).sum()
        return torch.eye(self.n_topics).to(average) + is_program[:, None] * average

    def decoder_of(self, layer: str) -> Decoder:
        """The decoder of the layer's modality."""
        return self.decoders[self._modality_of[layer]]

    def relative_learning_rate(self, parameter: str) -> float:
        """A named parameter's learning rate, as a multiple of the plan's."""
        part, *path = parameter.split(".")
        if part == "decoders":
            return self.decoders[path[0]].learning_rate(path[-1])
        return self.pace.encoder_rate if part == "encoder" else _PRIOR_RATE

    def seed(self, seed: int) -> None:
        """Decide the draws of `forward`. They use the module's own generators, so threads can't disturb them."""
        self._seed = seed
        self._generators: dict[str, torch.Generator] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A generator doesn't survive the way to a spawned process, and training seeds each epoch anyway.
        return super().__getstate__() | {"_generators": {}}

    def _generator(self, device: str) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed)
        return self._generators[device]

    def _normal_like(self, like: torch.Tensor) -> torch.Tensor:
        source = str(like.device) if like.is_cuda else "cpu"
        return torch.randn(like.shape, generator=self._generator(source), device=source).to(like)

    def weights(self, generator: torch.Generator | None = None) -> tuple[Weights, torch.Tensor]:
        """Every layer's weights, drawn with a `generator` or else at their mean, and all global divergences."""
        weights: Weights = {}
        divergences = []
        for decoder in self.decoders.values():
            own, divergence = decoder.weights(generator)
            weights |= own
            divergences.append(divergence + decoder.nuisance_penalty())
        return weights, reduce(torch.add, divergences)

    def frequencies(
        self, layer: str, cells: Minibatch | None, theta: torch.Tensor, weights: Weights
    ) -> torch.Tensor:
        """Cells x features: the expected share of each; with no `cells`, in an average batch."""
        rates = self.decoder_of(layer).rates(layer, cells, theta, weights)
        return rates / rates.sum(1, keepdim=True)

    def log_likelihood(
        self, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The log-likelihood summed over cells and layers, and each cell's own in each layer."""
        terms = {
            layer: self.decoder_of(layer).log_likelihood(layer, cells, theta, weights)
            for layer in self.layers
        }
        total = reduce(torch.add, (summed for summed, _ in terms.values()))
        return total, {layer: per_cell for layer, (_, per_cell) in terms.items()}

    def logits(self, cells: Minibatch, weights: Weights | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """The posterior mean and standard deviation of each cell's logits.

        For a cell with one topic they are the log of that topic's exact posterior, and zero.
        """
        if self.amortised:
            return self.encoder(cells)
        with torch.no_grad():
            if self.spec.membership == "given":
                logits = (
                    one_hot(cells.labels, self.n_columns)[:, self.columns].to(self.encoder.batch_shifts).log()
                )
            else:
                weights = weights or self.weights()[0]
                scores = (
                    cast(NoisyDecoder, part).pure_log_likelihoods(cells, weights)
                    for part in self.decoders.values()
                )
                logits = sum(scores, self.prior.get_parameter("size_logits").data).log_softmax(1)
        return logits, torch.zeros_like(logits)

    def mixtures(self, cells: Minibatch, weights: Weights, *, refine: bool) -> torch.Tensor:
        """Cells x topics: the weights of the topics' loadings, which the decoders take as `theta`."""
        return self.prior.mix(self.best_logits(cells, weights, refine=refine)[0])

    def proportions(self, mixtures: torch.Tensor) -> torch.Tensor:
        """What users get: rows that sum to 1, over the columns of the results."""
        return self.pad(self.prior.shares(mixtures))

    @torch.no_grad()
    def best_logits(
        self, cells: Minibatch, weights: Weights, *, refine: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `logits`, and with `refine` moved to each cell's posterior mode given `weights`."""
        z, sd = self.logits(cells, weights)
        if not (refine and self.amortised):
            return z, sd
        with self.frozen():
            z = self._refined(cells, weights, z, sd.square().clamp_max(_LARGEST_FIRST_VARIANCE))
        return (toward_anchors(self, cells, weights, z) if len(self.decoders) > 1 else z), sd

    def _refined(
        self, cells: Minibatch, weights: Weights, z: torch.Tensor, variance: torch.Tensor
    ) -> torch.Tensor:
        def likelihood(cells: Minibatch, theta: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            with torch.enable_grad():
                free = theta.detach().requires_grad_()
                total, by_layer = self.log_likelihood(cells, free, weights)
                return reduce(torch.add, by_layer.values()), torch.autograd.grad(total, free)[0]

        kinds = {part.likelihood for part in self.spec.modalities.values()}
        # Under the paper's narrow prior a few steps of descent reach the mode.
        is_hard = self.spec.proportion_prior != "normal"
        if not is_hard or kinds != {"dirichlet-multinomial"} or self.n_topics > _MOST_TOPICS_FOR_QUADRATICS:
            return by_descent(partial(likelihood, cells), self.prior, z, variance)
        parts, n_parts = [], -(-len(z) * self.n_topics**2 // _FLOATS_OF_QUADRATICS)
        for rows in np.array_split(np.arange(len(z)), n_parts):
            some, theta = cells.take(rows) if n_parts > 1 else cells, self.prior.mix(z[rows])
            by_layer = (curvature(self.decoder_of(name), name, some, theta, weights) for name in self.layers)
            information = reduce(torch.Tensor.add_, by_layer)
            parts.append(by_quadratics(likelihood, self.prior, some, z[rows], variance[rows], information))
        return torch.cat(parts)

    @contextmanager
    def frozen(self, part: torch.nn.Module | None = None) -> Iterator[None]:
        """Hold the parameters, or those of a part, still. That spares the kernels their gradients."""
        learning = [parameter for parameter in (part or self).parameters() if parameter.requires_grad]
        for parameter in learning:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in learning:
                parameter.requires_grad_(True)

    def forward(self, tensors: Minibatch | Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Scvi's pass of inference, generation and loss, on our minibatch or on a batch of its own loader."""
        return super().forward(
            {"cells": tensors} if isinstance(tensors, Minibatch) else tensors, *args, **kwargs
        )

    def _get_inference_input(self, tensors: Mapping[str, Any], **_: Any) -> dict[str, Any]:
        if "cells" in tensors:
            return dict(tensors)
        return {"cells": Minibatch.from_scvi(tensors, self.spec.n_features).to(self.device)}

    def _get_generative_input(
        self, tensors: Any, inference_outputs: dict[str, Any], **_: Any
    ) -> dict[str, Any]:
        return {"z": inference_outputs["z"]}

    def inference(self, cells: Minibatch) -> dict[str, Any]:
        """The posterior of each cell's logits, and a draw from it."""
        mean, sd = self.logits(cells)
        # Validating would wait for the GPU.
        qz = torch.distributions.Normal(mean, sd, validate_args=False)
        return {"qz": qz, "z": mean + sd * self._normal_like(sd), "cells": cells}

    def generative(self, z: torch.Tensor) -> dict[str, Any]:
        """Topic proportions and a draw of the loadings. Rates are left to the likelihood, which tiles them."""
        weights, kl = self.weights(self._generator("cpu"))
        return {"theta": self.prior.mix(z), "weights": weights, "kl_global": kl}

    def loss(
        self,
        tensors: Any,
        inference_outputs: dict[str, Any],
        generative_outputs: dict[str, Any],
        kl_weight: float | torch.Tensor = 1.0,
        n_obs: int = 1,
    ) -> LossOutput:
        """The negative ELBO per cell, with the loadings' KL spread over the `n_obs` training cells."""
        cells, qz = inference_outputs["cells"], inference_outputs["qz"]
        total, by_layer = self.log_likelihood(
            cells, generative_outputs["theta"], generative_outputs["weights"]
        )
        kl_local, kl_global = self.prior.kl(qz.loc, qz.scale), generative_outputs["kl_global"]
        loss = -total / len(kl_local) + kl_weight * (kl_local.mean() + kl_global / n_obs)
        reconstruction = {layer: -per_cell for layer, per_cell in by_layer.items()}
        return LossOutput(
            loss=loss, reconstruction_loss=reconstruction, kl_local=kl_local, kl_global=kl_global
        )

    @torch.no_grad()
    def marginal_ll(self, cells: Minibatch, streams: Sequence[np.random.Generator]) -> torch.Tensor:
        """Each cell's log-likelihood with its logits integrated out, at the mean loadings.

        Each of the `streams` gives one importance sample. Cells with one topic need none: their ELBO is exact.
        """
        weights = self.weights()[0]
        mean, sd = self.logits(cells, weights)

        def log_likelihood(z: torch.Tensor) -> torch.Tensor:
            return reduce(torch.add, self.log_likelihood(cells, self.prior.mix(z), weights)[1].values())

        if not self.amortised:
            return log_likelihood(mean) - self.prior.kl(mean, sd)
        proposal = torch.distributions.Normal(mean, sd, validate_args=False)
        log_sum = torch.full_like(mean[:, 0], -torch.inf)
        for rng in streams:
            z = self.draw_logits(mean, sd, rng)
            log_sum = log_sum.logaddexp(
                log_likelihood(z) + self.prior.log_density(z) - proposal.log_prob(z).sum(1)
            )
        return log_sum - math.log(len(streams))

    def draw_mixtures(self, mean: torch.Tensor, sd: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        """`mixtures` at a draw of the logits."""
        return self.prior.mix(self.draw_logits(mean, sd, rng))

    @staticmethod
    def draw_logits(mean: torch.Tensor, sd: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        """A draw from a stream, which gives a cell the same numbers however the cells are cut into chunks."""
        return mean + sd * to_device(
            torch.from_numpy(rng.standard_normal(mean.shape, np.float32)), mean.device
        )


def _resize_to_state(module: TopicModule, state: Mapping[str, torch.Tensor], prefix: str, *_: Any) -> None:
    """Make room for another number of topics, from a file, a checkpoint or another process."""
    if (columns := state.get(f"{prefix}columns")) is not None:
        width = len(state[f"{prefix}encoder.covariance"]) // len(module.layers)
        if (len(columns), width) != (module.n_topics, module.encoder.width):
            module.resize(len(columns), columns.tolist(), width)
