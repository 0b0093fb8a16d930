"""The emulator refuses what CUDA refuses, and nothing else."""

import numpy as np
import pytest
import torch

from tests.gpu.emulator import DEVICE, DeviceError, emulating

ON_HOST, REPEATED = torch.arange(6.0).view(2, 3), torch.tensor([0, 1, 0])

REFUSED = {
    "a sum": (lambda x: x + ON_HOST, "mixes devices"),
    "a product": (lambda x: x @ ON_HOST.T, "mixes devices"),
    "stacking a host number": (lambda x: torch.stack([x.sum(), torch.tensor(1.0)]), "mixes devices"),
    "adding to a host number": (lambda x: torch.tensor(1.0).add_(x.sum()), "mixes devices"),
    "indexing the host": (lambda x: ON_HOST[x > 0], "mixes devices"),
    "host indices in index_select": (lambda x: x.index_select(1, REPEATED), "mixes devices"),
    "host values under a mask": (lambda x: x.__setitem__(x < 2, ON_HOST[0, :2]), "mixes devices"),
    "numpy": (lambda x: x.numpy(), "numpy"),
    "asarray": (np.asarray, "numpy"),
    "a generator in a factory": (
        lambda x: torch.rand(2, device=x.device, generator=torch.Generator()),
        "generator",
    ),
    "a generator in place": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    "index_add": (lambda x: x.index_add(1, REPEATED.to(DEVICE), x), "nondeterministic"),
    "scatter_add": (lambda x: x.scatter_add_(1, REPEATED.to(DEVICE).expand(2, 3), x + 1), "nondeterministic"),
    "a gradient that adds": (
        lambda x: x.requires_grad_().index_select(1, REPEATED.to(DEVICE)).sum().backward(),
        "nondeterministic",
    ),
    "median": (lambda x: x.median(0), "nondeterministic"),
    "cumsum": (lambda x: x.cumsum(0), "nondeterministic"),
    "bincount": (lambda x: REPEATED.to(DEVICE).bincount(x[0]), "nondeterministic"),
    "histc": (lambda x: x.histc(), "nondeterministic"),
}

ALLOWED = {
    "a host number": lambda x: x * torch.tensor(2.0),
    "host indices": lambda x: x[:, REPEATED],
    "a list of indices": lambda x: x[:, [2, 0]],
    "a copy from the host": lambda x: x.copy_(ON_HOST + 1),
    "a factory": lambda x: torch.tensor([1, 2], device=x.device) + torch.ones(2, device=x.device),
    "writing through a view": lambda x: (x[0].zero_(), x)[1],
    "reshaping in place": lambda x: x.unsqueeze_(0).transpose_(0, 2),
    "sums without repeats": lambda x: x.index_add(1, torch.arange(3, device=x.device), x),
    "whole numbers": lambda x: x.long().cumsum(0).flatten().bincount(),
    "the median of all": lambda x: x.median(),
    "a gradient": lambda x: torch.autograd.grad(x.requires_grad_().square().sum(), x)[0],
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(name):
    action, message = REFUSED[name]
    with emulating(), pytest.raises(DeviceError, match=message):
        action(ON_HOST.to(DEVICE))


@pytest.mark.parametrize("name", ALLOWED)
def test_it_gives_the_cpus_values(name):
    expected = ALLOWED[name](ON_HOST.clone())
    with emulating():
        found = ALLOWED[name](ON_HOST.to(DEVICE))
        assert (found.device, found.shape) == (DEVICE, expected.shape)
        assert torch.equal(found.cpu(), expected)
