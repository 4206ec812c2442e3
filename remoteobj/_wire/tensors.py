"""Pickling torch's CPU tensors as arrays are pickled: their memory goes beside the pickle.

torch's own way copies a tensor several times, and sends the whole storage of a slice. Nothing here
imports torch unless a tensor has arrived.
"""

from __future__ import annotations

import pickle
import sys
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

_WORTH_SHARING = 2**20  # A smaller one is copied on arrival, into memory that torch can resize.


def tensor_class() -> type | None:
    return getattr(sys.modules.get("torch"), "Tensor", None)


def reduce_tensor(tensor: Any) -> Any:
    if not _is_ordinary(tensor):
        return tensor.__reduce_ex__(5)
    import numpy as np

    data = tensor.detach()
    steps = zip(data.shape, data.stride())
    span = 1 + sum((length - 1) * stride for length, stride in steps)
    if span > data.numel():  # It skips some of its memory.
        data, span = data.contiguous(), data.numel()
    # Not `data.numpy()`, which knows no bfloat16, and which forbids resizing the tensor for good.
    layout = {"data": (data.data_ptr(), False), "shape": (span * data.element_size(),)}
    owner = SimpleNamespace(__array_interface__=layout | {"typestr": "|u1"}, tensor=data)
    memory = pickle.PickleBuffer(np.asarray(owner).data)
    parts = memory, data.dtype, tuple(data.shape), data.stride(), tensor.requires_grad
    return _rebuild, parts


def _is_ordinary(tensor: Any) -> bool:
    if not tensor.is_cpu or tensor.layout is not sys.modules["torch"].strided or vars(tensor):
        return False
    if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    return bool(tensor.numel() and tensor.data_ptr() and not any(getattr(tensor, "names", ())))


def _rebuild(memory: Any, dtype: Any, shape: Any, strides: Any, requires_grad: bool) -> Any:
    torch: Any = __import__("torch")
    flat = torch.frombuffer(memory, dtype=torch.uint8)
    storage = (flat if len(memory) >= _WORTH_SHARING else flat.clone()).untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
    return tensor.requires_grad_(requires_grad)


def tensor_bytes(tensor: Any) -> bytes:
    """Its elements in order, whatever its dtype and device."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    dense = flat.clone(memory_format=sys.modules["torch"].contiguous_format)
    return bytes(dense.view(sys.modules["torch"].uint8).numpy())


def is_fresh_tensor(tensor: Any) -> bool:
    """Whether it is on the CPU, outside any graph, and alone in using its memory."""
    if tensor.requires_grad or tensor.grad is not None or not _is_ordinary(tensor):
        return False
    if not tensor.untyped_storage().resizable():  # An array or another process has its memory.
        return False
    with suppress(AttributeError):  # A torch that does not tell.
        return _use_counts(tensor) in _use_counts_when_fresh()
    return False


def _use_counts(tensor: Any) -> tuple[int, ...]:
    """How often the tensor, its memory and the tensor that it is a view of are referred to."""
    storage = tensor.untyped_storage()
    storage_uses = sys.modules["torch"]._C._storage_Use_Count(storage._cdata)
    counts = tensor._use_count(), storage_uses, sys.getrefcount(storage)
    if tensor._base is None:
        return counts
    return *counts, tensor._base._use_count(), sys.getrefcount(tensor._base)


@cache
def _use_counts_when_fresh() -> list[tuple[int, ...]]:
    """Of a new tensor and of a view of one. They are measured, since versions of torch differ."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        samples = torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu").view(1, 1)
        return list(map(_use_counts, samples))


def refuse_gradients(tensor: Any) -> None:
    """Make a backward pass raise if it reaches this copy of one of the caller's tensors."""
    if tensor.requires_grad:
        tensor.register_hook(_refuse)


def _refuse(gradient: Any) -> None:
    raise RuntimeError(
        "gradients cannot flow from the worker back to a tensor of your own process, which was "
        "copied when you passed it. Build the whole graph from live values, or detach() your "
        "tensor; copy.deepcopy(value) gives you a live tensor without its graph"
    )


_refuse.__torch_unserializable__ = True  # type: ignore[attr-defined]  # Or saving a tensor warns.
