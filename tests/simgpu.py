"""A simulated GPU, and a process-group backend with NCCL's rules.

    simgpu.install()
    dist.init_process_group("strict")
    dist.all_reduce(torch.ones(3, device=f"gpu:{rank}"))

"gpu" is a real second torch device (PrivateUse1) over host memory. Its tensors hold real values, and refuse `.numpy()`
and operands on another device. It shows placement, blocking copies and peak memory. A copy to the CPU that does not
block arrives only at a wait. It tracks which storages `Tensor.pin_memory` has made. It has no streams, and backward
passes do not run on it.

torch cannot forget a device, so `install` is for forked ranks only. Importing this module changes nothing.
"""

import collections
import ctypes
import dataclasses
import functools
import multiprocessing
import threading
import types
import weakref

import torch
import torch.distributed as dist
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.dlpack import from_dlpack, to_dlpack

aten = torch.ops.aten

# DLPack's codes for the two kinds of device, and where a DLTensor keeps its own.
_DLPACK_CPU = 1
_DLPACK_PRIVATE_USE = 12
_DLPACK_DEVICE_OFFSET = 8
_CPU = torch.device("cpu")
# What a copy to the CPU holds until it is waited for.
POISON = 99


@dataclasses.dataclass
class Usage:
    """What this process has done with its GPUs."""

    bytes: int = 0
    peak_bytes: int = 0
    devices: set[int] = dataclasses.field(default_factory=set)  # those on which memory was allocated
    blocking_copies: int = 0
    most_copies_under_way: int = 0
    collectives: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def allocate(self, size, index):
        self.bytes += size
        self.peak_bytes = max(self.peak_bytes, self.bytes)
        self.devices.add(index)

    def free(self, size):
        self.bytes -= size


class DeviceModule:
    """`torch.gpu`, with the names that `torch.cuda` has."""

    def __init__(self, visible, capacity, has_float64):
        self.visible = list(visible)
        self.capacity = capacity
        self.has_float64 = has_float64
        self._generators = [torch.Generator() for _ in self.visible]
        self._thread = threading.local()
        self._device_was_set = False

    def is_available(self):
        return True

    def is_initialized(self):
        return self._device_was_set or bool(usage.devices)

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return len(self.visible)

    def current_device(self):
        """As in CUDA, each thread starts on device 0."""
        return getattr(self._thread, "index", 0)

    def set_device(self, device):
        self._thread.index = self.index_of(device)
        self._device_was_set = True

    def synchronize(self, device=None):
        _finish_copies(len(_copies_under_way))

    def current_stream(self, device=None):
        return None

    class Event:
        def record(self, stream=None):
            self._copies = len(_copies_under_way)

        def synchronize(self):
            _finish_copies(self._copies)

    def manual_seed(self, seed):
        self.generator().manual_seed(seed)

    def manual_seed_all(self, seed):
        for generator in self._generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device="gpu"):
        return self.generator(device).get_state()

    def set_rng_state(self, new_state, device="gpu"):
        self.generator(device).set_state(new_state)

    def generator(self, device="gpu"):
        return self._generators[self.index_of(device)]

    def index_of(self, device):
        index = device if isinstance(device, int) else torch.device(device).index
        if index is None:
            return self.current_device()
        if index >= len(self.visible):
            raise RuntimeError(f"GPU error: invalid device ordinal {index}")
        return index


usage = Usage()
_copies_under_way = []  # each is a source and its target, or None once it has ended
_libraries = []  # kernels stay registered for as long as their library lives


def install(visible=range(8), capacity=float("inf"), has_float64=True):
    """Give this process the device "gpu" and the backend "strict", which becomes that device's default.

    `visible` lists the machine's GPUs that this process sees, like CUDA_VISIBLE_DEVICES. `capacity` is in bytes.
    """
    assert multiprocessing.parent_process() is not None, "install the simulated GPU in forked ranks only"
    module = DeviceModule(visible, capacity, has_float64)
    backend_registration._setup_privateuseone_for_python_backend("gpu", module)
    _register_kernels()
    _follow_the_current_device(module)
    _simulate_pinned_memory()
    dist.Backend.register_backend("strict", StrictGroup, extended_api=True, devices=["gpu"])
    # Gloo claims CUDA too. Without that, no gloo group could be made in a job that was started with `device_id`.
    # Unlike CUDA tensors, ours still fail in gloo's collectives.
    dist.Backend.backend_capability["gloo"].append("gpu")
    torch.get_device_module.cache_clear()  # the parent process may have asked, and got the CPU's


def start_group(backend="strict", device_id=None):
    """`init_process_group` from the launcher's variables."""
    dist.init_process_group(backend, device_id=device_id)
    if device_id is not None:
        dist.group.WORLD.bound_device_id = device_id  # torch does not pass this on to a group written in Python


def _follow_the_current_device(module):
    """A device guard written in Python always answers 0, so what would ask it is pointed at `module`."""
    torch.accelerator.device_count = module.device_count
    torch.accelerator.current_device_index = module.current_device
    torch.accelerator.set_device_index = module.set_device
    torch.accelerator.synchronize = module.synchronize
    original_to = torch.Tensor.to

    def with_index(argument):
        if isinstance(argument, (str, torch.device)) and str(argument) == "gpu":
            return torch.device("gpu", module.current_device())
        return argument

    def to(tensor, *args, **kwargs):
        return original_to(tensor, *map(with_index, args), **{key: with_index(kwargs[key]) for key in kwargs})

    torch.Tensor.to = to


# Memory


def _simulate_pinned_memory():
    """As with CUDA, views of a pinned tensor are pinned, and copies are not."""
    pinned_storages = weakref.WeakSet()

    def is_pinned(tensor):
        return tensor.untyped_storage() in pinned_storages

    def pin_memory(tensor):
        if not tensor.is_cpu:
            raise RuntimeError("only dense CPU tensors can be pinned")
        if not is_pinned(tensor):
            tensor = tensor.clone()
            pinned_storages.add(tensor.untyped_storage())
        return tensor

    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.pin_memory = pin_memory


def _relabel(tensor, dlpack_device, index):
    """The same memory, as a tensor on another device."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    capsule = to_dlpack(tensor)
    device_field = (ctypes.c_int32 * 2).from_address(get_pointer(capsule, b"dltensor") + _DLPACK_DEVICE_OFFSET)
    device_field[:] = [dlpack_device, index]
    return from_dlpack(capsule)


def _host_view(tensor):
    """A CPU tensor that shares the memory of `tensor`."""
    if tensor.device.type != "gpu":
        return tensor
    with torch._C.DisableTorchFunction():
        if tensor.numel() == 0:
            return torch.empty(tensor.shape, dtype=tensor.dtype)
        if tensor.requires_grad:
            tensor = tensor.detach()
        return _relabel(tensor, _DLPACK_CPU, 0)


def _allocate(like, device):
    """Memory on `device` for the shape, strides and dtype of the meta tensor `like`."""
    if like.dtype is torch.float64 and not torch.gpu.has_float64:
        raise TypeError("Cannot convert a GPU tensor to float64, as this device does not support it")
    size = like.untyped_storage().nbytes()
    if usage.bytes + size > torch.gpu.capacity:
        raise torch.OutOfMemoryError(f"GPU out of memory. Tried to allocate {size} bytes")
    index = torch.gpu.index_of(device)
    memory = memoryview(bytearray(max(size, like.itemsize)))
    usage.allocate(size, index)
    weakref.finalize(memory, usage.free, size)
    with torch._C.DisableTorchFunction():
        flat = _relabel(torch.frombuffer(memory, dtype=like.dtype), _DLPACK_PRIVATE_USE, index)
        return _run_cpu_kernel(aten.as_strided.default, flat, like.shape, like.stride(), 0).data


# Kernels


def _empty(size, dtype=None, device=None, **_):
    return _allocate(torch.empty(size, dtype=dtype, device="meta"), device)


def _empty_strided(size, stride, dtype=None, device=None, **_):
    return _allocate(torch.empty_strided(size, stride, dtype=dtype, device="meta"), device)


def _copy(source, target, non_blocking=False):
    if source.device.type != target.device.type and not non_blocking:
        usage.blocking_copies += 1
        _finish_copies(len(_copies_under_way))
    if non_blocking and target.is_cpu:
        _copies_under_way.append((_host_view(source).clone(), target.fill_(POISON)))
        usage.most_copies_under_way = max(usage.most_copies_under_way, sum(map(bool, _copies_under_way)))
        return target
    _host_view(target).copy_(_host_view(source))
    return target


def _finish_copies(count):
    for number, copy in enumerate(_copies_under_way[:count]):
        if copy is not None:
            with torch.inference_mode():
                copy[1].copy_(copy[0])
            _copies_under_way[number] = None


def _randperm(n, **options):
    return _compute_on_host(aten.randperm.generator, n, generator=None, **options)


def _run_cpu_kernel(op, *args, **kwargs):
    """For views, whose kernels touch no memory and so work on any device."""
    return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def _device_of_operands(op, args, kwargs):
    """The one device that `op` runs on. As in CUDA, scalars and indices may lie on the CPU."""
    devices = set()
    for tensor in tree_leaves((args, kwargs)):
        if not isinstance(tensor, torch.Tensor):
            continue
        is_index = "index" in op.__name__ and tensor.dtype in (torch.int64, torch.bool)
        if not (tensor.is_cpu and (tensor.ndim == 0 or is_index)):
            devices.add(tensor.device)
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices} ({op})")
    return kwargs.get("device") or devices.pop()


def _compute_on_host(op, *args, **kwargs):
    """Run `op` on host views of its operands, and put what it makes on their device."""
    device = _device_of_operands(op, args, kwargs)
    if op is aten._local_scalar_dense.default:
        usage.blocking_copies += 1
    operands = {}  # by the id of their host views, so that an in-place operation returns its operand

    def to_host(value):
        if isinstance(value, torch.device):
            return _CPU
        if not isinstance(value, torch.Tensor):
            return value
        view = _host_view(value)
        operands[id(view)] = value
        return view

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in operands:
            return operands[id(value)]
        result = _empty(value.shape, value.dtype, device)
        _host_view(result).copy_(value)
        return result

    host_args, host_kwargs = tree_map(to_host, (args, kwargs))
    draws = any(argument.name == "generator" for argument in op._schema.arguments)
    if draws and host_kwargs.get("generator") is None:
        host_kwargs["generator"] = torch.gpu.generator(device)
    if "out" in host_kwargs and host_kwargs["out"].numel() == 0:
        host_kwargs["out"] = host_kwargs["out"].clone()  # the kernel will resize it
    return tree_map(to_device, op(*host_args, **host_kwargs))


def _register_kernels():
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(_compute_on_host, "PrivateUse1")
    kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
    kernels.impl("empty.memory_format", _empty)
    kernels.impl("empty_strided", _empty_strided)
    kernels.impl("_copy_from", _copy)
    kernels.impl("randperm", _randperm)
    for op in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default):
        kernels.impl(op, functools.partial(_run_cpu_kernel, op))
    # torch's generic versions of these resize their output, which memory from Python cannot do.
    for op in (aten.cat.default, aten.index.Tensor, aten.arange.default, aten.arange.start, aten.arange.start_step):
        kernels.impl(op, functools.partial(_compute_on_host, op))
    _libraries.extend([everything, kernels])


# Collectives


class StrictGroup(dist.ProcessGroup):
    """NCCL's rules, with gloo moving the data.

    It takes contiguous GPU tensors only, no two ranks may use the same GPU, and `device_id` binds it to one device.
    """

    def __init__(self, options, _backend_options):
        super().__init__(options.group_rank, options.group_size)
        self._gloo = dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, options.timeout)
        self._store = options.store
        self._connected_devices = set()

    def getBackendName(self):
        return "strict"

    def _get_backend(self, device):
        return types.SimpleNamespace(supports_splitting=False)

    def allreduce(self, tensors, options):
        return self._gloo.allreduce(self._admit("all_reduce", tensors), options)

    def broadcast(self, tensors, options):
        return self._gloo.broadcast(self._admit("broadcast", tensors), options)

    def allgather(self, outputs, inputs, *options):
        own, *gathered = self._admit("all_gather", [inputs[0], *outputs[0]])
        return self._gloo.allgather([gathered], [own], *options)

    def all_to_all_single(self, output, source, output_sizes, source_sizes, options):
        output, source = self._admit("all_to_all", [output, source])
        return self._gloo.alltoall_base(output, source, output_sizes, source_sizes, options)

    alltoall_base = all_to_all_single

    def barrier(self, options=None):
        return self._gloo.barrier()

    def _admit(self, name, tensors):
        """Host views of `tensors`, if NCCL would take them."""
        # In "cpu:gloo,gpu:strict", torch lets a group written in Python stand for both backends.
        if all(tensor.is_cpu for tensor in tensors) and "cpu:" in dist.get_backend_config(self):
            return tensors
        usage.collectives[name] += 1
        for tensor in tensors:
            if tensor.is_cpu:
                raise RuntimeError("No backend type associated with device type cpu")
            if tensor.dtype is torch.int16 or not tensor.is_contiguous():
                raise TypeError("NCCL takes neither int16 nor tensors that are not contiguous")
        device = tensors[0].device
        if self.bound_device_id not in (None, device):
            raise dist.DistBackendError(f"Tensor found on {device} but backend constrained to {self.bound_device_id}")
        if device not in self._connected_devices:
            self._connect(device)
        return [_host_view(tensor) for tensor in tensors]

    def _connect(self, device):
        """NCCL makes a communicator when a device is first used, and waits until all ranks make one."""
        communicator = len(self._connected_devices)
        self._connected_devices.add(device)
        self._store.set(f"communicator {communicator}/{self.rank()}", str(torch.gpu.visible[device.index]))
        gpus = [int(self._store.get(f"communicator {communicator}/{rank}")) for rank in range(self.size())]
        if len(set(gpus)) < len(gpus):
            raise dist.DistBackendError(f"Duplicate GPU detected: the ranks use {gpus}")
