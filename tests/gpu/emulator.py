"""A device that computes on the CPU, and refuses what a CUDA card refuses or doesn't repeat exactly.

It borrows the name of torch's "lazy" device, which every build knows and nothing else here uses.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("lazy", 0)

_COPIES = {"_to_copy", "copy"}
_TAKE_HOST_INDICES = {"index", "index_put", "_index_put_impl"}
_TAKE_HOST_SCALARS = {
    "fill",
    "masked_fill",
    "index_fill",
    "where",
    "floor_divide",
    "rsub",
} | _TAKE_HOST_INDICES
"""Beside the pointwise operations."""
_ATOMIC_SUMS = {"index_add", "scatter_add", "scatter_reduce", "index_reduce"}


class DeviceError(Exception):
    """No RuntimeError, which `train` would turn into a warning in its last step."""


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        with torch.inference_mode(host.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
            )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise DeviceError("The emulated device is switched off.")

    def numpy(self, *, force=False):
        if not force:
            raise DeviceError("Can't convert a device tensor to numpy.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.host.tolist()

    def __format__(self, spec):
        return format(self.host, spec)

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)


class Emulator(TorchDispatchMode):
    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if torch.is_inference_mode_enabled():  # where autograd no longer splits composite operations
            with self:
                if (result := op.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        inside, outside = {}, []

        def unwrap(value):
            if isinstance(value, DeviceTensor):
                inside[id(value.host)] = value
                return value.host
            if isinstance(value, torch.Tensor):
                outside.append(value)
            return type(value)(map(unwrap, value)) if type(value) in (list, tuple) else value

        def wrap(value):
            if not isinstance(value, torch.Tensor):
                return type(value)(map(wrap, value)) if type(value) in (list, tuple) else value
            if (written := inside.get(id(value))) is None:
                return DeviceTensor(value)
            if torch.Tag.inplace_view in op.tags or written.shape != value.shape:
                with torch.utils._mode_utils.no_dispatch():
                    _follow_layout(written)
            return written

        plain, options = unwrap(args), {key: unwrap(value) for key, value in (kwargs or {}).items()}
        target = options.get("device")
        if to_device := target is not None and target.type == DEVICE.type:
            options["device"] = torch.device("cpu")
        if not (inside or to_device):
            return op(*plain, **options)
        name = op.overloadpacket.__name__.removesuffix("_")
        if inside and outside and name not in _COPIES:
            _check_mixture(op, name, args, outside)
        if options.get("generator") is not None:
            raise DeviceError(f"{op} on the device got a generator of the CPU.")
        if _varies_between_runs(op, name, plain):
            raise DeviceError(f"{op} is nondeterministic on CUDA.")
        result = op(*plain, **options)
        leaves = not isinstance(args[0], DeviceTensor) if name == "copy" else target and not to_device
        return result if leaves else wrap(result)


def _follow_layout(tensor):
    host = tensor.host
    with torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.Meta):
        tensor.as_strided_(host.shape, host.stride(), host.storage_offset())


def _check_mixture(op, name, args, on_host):
    """CUDA reads indices and single numbers from the host, but never writes there or indexes it."""
    if name in _TAKE_HOST_INDICES:
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in args[1])]
    takes_scalars = torch.Tag.pointwise in op.tags or name in _TAKE_HOST_SCALARS
    for tensor in on_host:
        if tensor.ndim or not takes_scalars or (tensor is args[0] and op._schema.is_mutable):
            raise DeviceError(f"{op} mixes devices: a tensor of shape {tuple(tensor.shape)} is on the CPU.")


def _varies_between_runs(op, name, args):
    """After the list in `torch.use_deterministic_algorithms`."""
    if name in _ATOMIC_SUMS:
        # Where no two terms meet, as in the gradient of a gather without repeats, their order can't matter.
        index = args[2].sort(args[1] if args[2].ndim > 1 else 0).values
        return args[0].is_floating_point() and bool(
            (index.diff(dim=args[1] if index.ndim > 1 else 0) == 0).any()
        )
    if name in ("median", "nanmedian"):
        return op._overloadname != "default"
    if name == "cumsum":
        return args[0].is_floating_point()
    if name == "bincount":
        return len(args) > 1 and args[1] is not None
    return name in ("histc", "put", "nll_loss2d_forward")


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def parse_devices(devices):
        return 1


@contextmanager
def _known_to_lightning():
    choose = _AcceleratorConnector._choose_strategy

    def choose_strategy(connector):
        return (
            SingleDeviceStrategy(DEVICE) if connector._accelerator_flag == DEVICE.type else choose(connector)
        )

    with (
        patch.dict(AcceleratorRegistry),
        patch.object(_AcceleratorConnector, "_choose_strategy", choose_strategy),
    ):
        AcceleratorRegistry.register(DEVICE.type, _Accelerator)
        yield


@contextmanager
def emulating():
    """Inside, tensors can lie on `DEVICE`. It gives the name that `train` and `load` take as `accelerator`."""
    lifts = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(
        True
    )  # or `torch.tensor(..., device=...)` would go round the emulator
    try:
        with (
            torch.autograd.set_multithreading_enabled(False),
            patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: ["cpu", DEVICE.type]),
            _known_to_lightning(),
            Emulator(),
        ):
            yield DEVICE.type
    finally:
        torch._C._set_only_lift_cpu_tensors(lifts)
