import pickle

import pytest
import torch

from remoteobj import ChildProxy
from remoteobj._wire.serialize import dumps, dumps_carefully, loads, seal
from remoteobj._wire.tensors import is_fresh_tensor, is_in_shared_storage, refuse_gradients
from tests.support.objects import Thing

pytestmark = pytest.mark.extended


class Tagged(torch.Tensor):
    pass


def tensors():
    grid = torch.arange(24.0).reshape(2, 3, 4)
    noted = grid.clone()
    noted.note = "kept"
    yield from (grid.to(kind) for kind in (torch.bfloat16, torch.float16, torch.bool, torch.int64))
    yield from (grid.permute(2, 0, 1), grid[:, 1], grid[1], grid[0, 0, 1], grid[:0], noted)
    yield from (grid[0, 0].expand(9, 4), grid.to(torch.complex64).conj(), grid.to_sparse())
    yield from (grid.clone().requires_grad_(), grid.clone().requires_grad_() * 2)
    yield from (torch.nn.Parameter(grid), grid.as_subclass(Tagged), torch.ones(2**19))


def facts(tensor):
    kind = type(tensor), tensor.dtype, tensor.layout, tensor.shape, vars(tensor)
    return kind, tensor.requires_grad, tensor.is_leaf, tensor.to_dense().tolist()


def test_tensors_arrive_as_pickle_would_give_them():
    with ChildProxy(Thing) as proxy:
        for tensor in tensors():
            expected = facts(pickle.loads(pickle.dumps(tensor)))
            assert facts(proxy.call_sync("echo", tensor)) == expected
            assert facts(proxy.call_sync("echo", [tensor, lambda: 0])[0]) == expected
        source = torch.zeros(2, 3).T
        first, second = proxy.call_sync("echo", [source, source])
        assert first is second and first.stride() == source.stride()
        first.resize_(100).fill_(1)
        assert not source.any() and source.resize_(100).shape == (100,)


@pytest.mark.parametrize("dump", [dumps, dumps_carefully])
def test_a_slice_sends_only_its_own_items(dump):
    large = torch.arange(10**6)
    for part in large[500:510], large[:: 10**5], large[:1].expand(10**6):
        chunks, buffers = seal(dump(part))
        assert sum(map(len, chunks + buffers)) < 500
        assert torch.equal(loads(dump(part)), part)


class TestPrivateParts:
    """If one of these fails after an upgrade of torch, `_wire/tensors.py` has to change."""

    def test_use_counts_tell_whether_a_tensor_is_alone_in_its_memory(self):
        tensor = torch.zeros(3)
        assert is_fresh_tensor(tensor)
        alias = tensor.detach()
        assert not is_fresh_tensor(tensor) and not is_fresh_tensor(alias)

    @pytest.mark.filterwarnings("error")
    def test_a_typed_storage_is_asked_without_a_warning(self):
        storage = torch.zeros(3).share_memory_()._typed_storage()
        assert storage._untyped_storage.is_shared() and is_in_shared_storage(storage)

    @pytest.mark.filterwarnings("error")
    def test_our_hook_does_not_make_saving_warn(self):
        tensor = torch.zeros(3, requires_grad=True)
        refuse_gradients(tensor)
        assert pickle.loads(pickle.dumps(tensor)).requires_grad
