"""Pickling torch's CPU tensors as arrays are pickled, and finding out who uses their memory.

torch's own pickling copies a tensor several times, and sends the whole storage of a slice. Here a
tensor's memory goes beside the pickle instead. Nothing imports torch unless a tensor has arrived.

The private parts of torch are used only here. `tests/wire/test_tensors.py` fails when one moves.
"""

from __future__ import annotations

import pickle
import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

# A smaller tensor is copied on arrival, into memory that torch can resize. A tensor of this size or
# more keeps the memory of its message.
_LARGE_BYTES = 2**20


def tensor_class() -> type | None:
    """Return `torch.Tensor`, or `None` if torch is not imported."""
    return getattr(sys.modules.get("torch"), "Tensor", None)


def is_from_torch(value: object) -> bool:
    """Whether the class of a value is defined by torch, as those of tensors and storages are."""
    return str(type(value).__module__).startswith("torch")


def is_in_shared_storage(value: Any) -> bool:
    """Whether a tensor or a storage is in CPU memory that torch shares between processes."""
    value = getattr(value, "_untyped_storage", value)  # A typed storage warns when it is asked.
    return bool(value.device.type == "cpu" and value.is_shared())


def reduce_tensor(tensor: Any) -> Any:
    """Reduce a tensor without copying its memory. An unusual tensor is left to torch."""
    if not _is_ordinary(tensor):
        return tensor.__reduce_ex__(5)
    data = tensor.detach()
    # The span is the number of elements in memory from the tensor's first to its last.
    span = 1 + sum((length - 1) * stride for length, stride in zip(data.shape, data.stride()))
    if span > data.numel():  # The tensor skips some of that memory, which need not be sent.
        data = data.contiguous()
        span = data.numel()
    memory = _memory_of(data, span * data.element_size())
    return _rebuild, (memory, data.dtype, tuple(data.shape), data.stride(), tensor.requires_grad)


def _memory_of(tensor: Any, size: int) -> pickle.PickleBuffer:
    """Return a buffer over the first `size` bytes of a tensor, which keeps the tensor alive.

    `tensor.numpy()` would not do: it knows no bfloat16, and forbids resizing the tensor for good.
    """
    import numpy

    is_read_only = False
    interface = {"data": (tensor.data_ptr(), is_read_only), "shape": (size,), "typestr": "|u1"}
    owner = SimpleNamespace(__array_interface__=interface, tensor=tensor)
    return pickle.PickleBuffer(numpy.asarray(owner).data)


def _is_ordinary(tensor: Any) -> bool:
    """Whether its dtype, shape, strides and CPU memory say everything about a tensor."""
    if not tensor.is_cpu or tensor.layout is not sys.modules["torch"].strided or vars(tensor):
        return False
    if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    if not tensor.numel() or not tensor.data_ptr():
        return False
    return not any(getattr(tensor, "names", ()))


def _rebuild(memory: Any, dtype: Any, shape: Any, strides: Any, requires_grad: bool) -> Any:
    torch: Any = __import__("torch")
    flat = torch.frombuffer(memory, dtype=torch.uint8)
    if len(memory) < _LARGE_BYTES:
        flat = flat.clone()
    return tensor_over(flat, dtype, shape, strides, requires_grad)


def tensor_over(flat: Any, dtype: Any, shape: Any, strides: Any, requires_grad: bool) -> Any:
    """Make a tensor that uses the memory of `flat`, which is a tensor of bytes."""
    tensor = sys.modules["torch"].empty(0, dtype=dtype, device="cpu")
    tensor.set_(flat.untyped_storage(), 0, shape, strides)
    return tensor.requires_grad_(requires_grad)


def tensor_bytes(tensor: Any) -> bytes:
    """Return the bytes of a tensor's elements in order, whatever its dtype and device."""
    torch = sys.modules["torch"]
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    dense = flat.clone(memory_format=torch.contiguous_format)
    return bytes(dense.view(torch.uint8).numpy())


def is_fresh_tensor(tensor: Any) -> bool:
    """Whether a tensor is on the CPU, outside any graph, and alone in using its memory."""
    if tensor.requires_grad or tensor.grad is not None or not _is_ordinary(tensor):
        return False
    if not tensor.untyped_storage().resizable():  # An array or another process has its memory.
        return False
    try:
        return _use_counts(tensor) in _use_counts_when_fresh()
    except AttributeError:  # This version of torch does not give the counts.
        return False


def _use_counts(tensor: Any) -> tuple[int, ...]:
    """Count the references to a tensor, to its memory, and to the tensor that it is a view of."""
    storage = tensor.untyped_storage()
    storage_uses = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
    counts = (tensor._use_count(), storage_uses, sys.getrefcount(storage))
    if tensor._base is None:
        return counts
    return (*counts, tensor._base._use_count(), sys.getrefcount(tensor._base))


@cache
def _use_counts_when_fresh() -> list[tuple[int, ...]]:
    """Measure the counts of a new tensor and of a new view, which differ between versions."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        new_tensor = torch.zeros(1, device="cpu")
        new_view = torch.zeros(1, device="cpu").view(1, 1)
        return [_use_counts(new_tensor), _use_counts(new_view)]


def refuse_gradients(tensor: Any) -> None:
    """Make a backward pass raise if it reaches this copy of one of the caller's tensors."""
    if tensor.requires_grad:
        tensor.register_hook(_refuse_gradient)


def _refuse_gradient(gradient: Any) -> None:
    raise RuntimeError(
        "gradients cannot flow from the worker back to a tensor of your own process, which was "
        "copied when you passed it. Build the whole graph from live values, or detach() your "
        "tensor; copy.deepcopy(value) gives you a live tensor without its graph"
    )


# Without this attribute, torch warns about the hook whenever the tensor is saved.
_refuse_gradient.__torch_unserializable__ = True  # type: ignore[attr-defined]
