"""Pickling torch's CPU tensors as arrays are pickled: their memory goes beside the pickle.

torch's own way copies a tensor several times, and sends the whole storage of a slice. Nothing here
imports torch unless a tensor has arrived.
"""

from __future__ import annotations

import pickle
import sys
from types import SimpleNamespace
from typing import Any

_WORTH_SHARING = 2**20  # A smaller one is copied on arrival, into memory that torch can resize.

guards_gradients = False  # While a worker pickles a result of `live`, which looks like a local one.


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
    return _rebuild_guarded if guards_gradients and tensor.grad_fn else _rebuild, parts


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


def _rebuild_guarded(*parts: Any) -> Any:
    def refuse(gradient: Any) -> None:
        raise RuntimeError(
            "gradients cannot flow back into the worker: this tensor is a copy of a result. Call "
            "backward() there, by a method or apply(); or detach() it to train only your own layers"
        )

    refuse.__torch_unserializable__ = True  # type: ignore[attr-defined]  # Or saving it warns.
    (tensor := _rebuild(*parts)).register_hook(refuse)
    return tensor
