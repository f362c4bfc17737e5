"""A stand-in for a GPU. Importing it registers the device "sim", whose tensors keep their numbers on the CPU.

It refuses what CUDA refuses: ``.numpy()``, mixed devices, CPU generators, and device indices into CPU tensors.
Like CUDA, it divides by a number by multiplying with its reciprocal, and it runs out of memory beyond ``CAPACITY``. It
also refuses what would not repeat there, or is reported to fail: ``scatter_add``, ``index_add`` and a huge ``eigh``.
``counting`` tallies kernels, reads that make the host wait, uploads, and draws from the device's own generator.
"""

import sys
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten, CPU = torch.ops.aten, torch._C.DispatchKey.CPU
_METADATA = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "set_"}
_COPIES = {"copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_NO_KERNEL = {"empty", "empty_strided", "resize_", "_efficientzerotensor", "_local_scalar_dense"}
_READS = {
    *("_local_scalar_dense", "nonzero", "equal", "masked_select", "unique_dim", "_unique2", "repeat_interleave"),
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "cholesky_inverse"),
}
_UNORDERED = {"scatter_add", "scatter_add_", "index_add", "index_add_"}
CAPACITY = [2**62]  # the most entries of one result
_tallies = []


@contextmanager
def counting(by_line=False):
    """Yield a counter of each kind of event or, ``by_line``, of each kind and line of phidro."""
    _tallies.append((counts := Counter(), by_line))
    try:
        yield counts
    finally:
        _tallies.pop()


def _count(kind):
    for counts, by_line in _tallies:
        frame = sys._getframe() if by_line else None
        while frame and not frame.f_globals["__name__"].startswith("phidro"):
            frame = frame.f_back
        counts[(kind, frame.f_globals["__name__"], frame.f_lineno) if frame else kind] += 1


def _is_here(thing):
    return getattr(thing, "device", thing).type == "sim"


def _to_host(tensor):
    if not _is_here(tensor):
        return tensor
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _to_device(host, tensor=None):
    """Return a tensor on the device, the given one or a new one, that shares the memory of one on the host."""
    if _is_here(host):
        return host
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device("sim:0"), memory.nbytes())
    storage.host = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset._op_dk(CPU, tensor, storage, *layout)


def _admit(name, op, args, kwargs):
    """Raise where CUDA would, and count what the operation would cost there."""
    leaves = tree_leaves((args, kwargs))
    if any(isinstance(each, torch.Generator) for each in leaves):
        raise RuntimeError(f"{name}: expected a 'sim' device type for generator but found 'cpu'")
    if name in _UNORDERED and args[0].is_floating_point() and torch._C._current_graph_task_id() < 0:  # not a gradient
        raise RuntimeError(f"{name}: sums in a different order on each run")
    if name == "_linalg_eigh" and args[0].shape[:-2].numel() > 32_000:
        raise RuntimeError(f"{name}: too many matrices in one batch")
    if name in _COPIES:
        source, target = args[1::-1] if name == "copy_" else (args[0], kwargs.get("device") or args[0])
        moved = _is_here(source) != _is_here(target) and source.numel()
        return _count(("read" if _is_here(source) else "upload") if moved else "kernel")
    on_host = [each for each in leaves if isinstance(each, torch.Tensor) and not _is_here(each)]
    if name in _INDEXING:
        if not _is_here(args[0]):
            raise RuntimeError(f"{name}: indices should be either on cpu or on the same device as the indexed tensor")
        for index in (index for index in args[1] if index is not None):
            if not _is_here(index) or index.dtype == torch.bool:
                _count("read" if _is_here(index) else "upload")
        on_host = [each for each in on_host if not any(each is index for index in args[1])]
    written = name.endswith("_") and any(each is args[0] for each in on_host)
    if written or any(each.ndim or name in ("cat", "stack") for each in on_host):  # a CPU scalar may take part
        found = [(each.device.type, tuple(each.shape)) for each in leaves if isinstance(each, torch.Tensor)]
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {found}")
    random = torch.Tag.nondeterministic_seeded in op.tags
    for kind, happens in {"read": name in _READS, "draw": random, "kernel": name not in _NO_KERNEL}.items():
        if happens:
            _count(kind)


def _is_number(divisor, originals):
    return not isinstance(divisor, torch.Tensor) or not _is_here(originals[id(divisor)][0])


def _kernel(op):
    name = op._schema.name.partition("::")[2]
    if name in _METADATA:
        return lambda *args, **kwargs: op._op_dk(CPU, *args, **kwargs)
    tensor_places = [i for i, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]

    def run(*args, **kwargs):
        _admit(name, op, args, kwargs)
        originals, leaving = {}, kwargs.get("device") is not None and not _is_here(kwargs["device"])

        def down(tensor):
            host = _to_host(tensor)
            originals[id(host)] = tensor, host
            return host

        def up(host):
            if host.numel() > CAPACITY[0] and not leaving:
                raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {host.numel()} entries")
            if id(host) not in originals:
                return host if leaving else _to_device(host)
            tensor, _ = originals[id(host)]
            resized = (tensor.shape, tensor.stride()) != (host.shape, host.stride())  # as an out= argument can be
            return _to_device(host, tensor) if resized else tensor

        numbers = any(isinstance(args[i], int | float) for i in tensor_places if i < len(args))
        args, kwargs = tree_map_only(torch.Tensor, down, (args, kwargs))
        if "device" in kwargs and not leaving:
            kwargs["device"] = torch.device("cpu")
        if name in ("div", "div_") and _is_number(args[1], originals) and not kwargs.get("rounding_mode"):
            reciprocal = (1 / torch.as_tensor(args[1], dtype=torch.float64, device="cpu")).item()
            return up(
                args[0].mul_(reciprocal) if name == "div_" else torch.mul(args[0], reciprocal, out=kwargs.get("out"))
            )
        return tree_map_only(torch.Tensor, up, (op.overloadpacket if numbers else op)(*args, **kwargs))

    return run


class _Backend(_DummyBackendModule):
    """Its random numbers come from the CPU's generator, so it has no state of its own."""

    def get_rng_state(self, device=None):
        return torch.empty(0)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def set_rng_state(self, state, device=None):
        pass


def _deepcopy(tensor, memo, plain=torch.Tensor.__deepcopy__):
    """The backend has no allocator for torch to copy a storage with."""
    if not _is_here(tensor):
        return plain(tensor, memo)
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


def _register():
    _setup_privateuseone_for_python_backend("sim", _Backend())
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.__deepcopy__ = _deepcopy
    library, has = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    for full in (full for full in torch._C._dispatch_get_all_op_names() if full.startswith("aten::")):
        name, _, overload = full.removeprefix("aten::").partition(".")
        basic = has(full, "CPU") and not has(full, "CompositeImplicitAutograd")
        if basic or name in (*_COPIES, "_linalg_check_errors", "_unsafe_index"):
            op = getattr(getattr(aten, name), overload or "default")
            library.impl(op, _kernel(op), "PrivateUse1")
    return library


_LIBRARY = _register()  # the kernels last as long as this object does
