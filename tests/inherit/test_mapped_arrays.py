"""A factory's arrays over shared memory are shared or refused, and never copied."""

import ctypes
import mmap
import tempfile

import numpy as np
import pytest

from remoteobj import ChildProxy, ProcessBackend, SerializationError

VIEWS = [
    lambda array: array,
    lambda array: array[5:1:-2],
    lambda array: np.asarray(array).reshape(2, 4).T,
    lambda array: np.lib.stride_tricks.sliding_window_view(array, 3),
]


def assert_shared(array, views):
    with ChildProxy(lambda: views) as proxy:
        for turn in range(2):
            array[:] = np.arange(8) + turn + 1
            seen = proxy.apply_sync(lambda held: [(type(v), v.tolist()) for v in held])
            assert seen == [(type(view), view.tolist()) for view in views]
            proxy.restart()


@pytest.mark.parametrize("offset", [0, 8, 70_000])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_memmap_and_its_views(tmp_path, mode, offset):
    writer = np.memmap(tmp_path / "table", float, "w+", offset, 8)
    table = np.memmap(tmp_path / "table", float, mode, offset, 8)
    (tmp_path / "table").unlink()
    assert_shared(writer, [view(table) for view in VIEWS])


def test_a_workers_writes_reach_the_file(backend, tmp_path):
    table = np.memmap(tmp_path / "table", float, "w+", 8, 4)[1:]
    with ChildProxy(lambda: table, backend=backend()) as proxy:
        proxy.live[0] = 5
        proxy.live.flush()
    assert np.fromfile(tmp_path / "table").tolist() == [0, 0, 5, 0, 0]


def test_the_envs_of_a_batch_and_a_drop_in_share_a_scripts_memmap(run):
    script = """
        from remoteobj.compat.gymnasium import AsyncVectorEnv
        table = np.memmap("table", float, "w+", shape=1)
        class Env(Base):
            def pay(self):
                return table[0]
        envs = AsyncVectorEnv([Env] * 2)
        with AsyncBatch([Env] * 3, workers=2) as batch:
            batch.reset(), envs.reset()
            batch.apply(lambda _: table[0])
            table[0] = 4
            say([*batch.step([0] * 3).rewards, *envs.step(np.zeros(2, int))[1]])
        envs.close()
    """
    assert run(script).said == [4] * 5


def test_a_file_without_a_name():
    with tempfile.TemporaryFile() as file:
        table = np.memmap(file, float, "w+", shape=8)
    assert_shared(table, [view(table) for view in VIEWS])


def test_the_shared_memory_of_multiprocessing(run):
    script = """
        import multiprocessing
        from multiprocessing.shared_memory import SharedMemory
        block = SharedMemory(create=True, size=64)
        locked = multiprocessing.get_context("spawn").Array("d", 8)
        raw = np.ctypeslib.as_array(multiprocessing.RawArray("d", 8))
        views = [np.ndarray(8, float, block.buf)[2:], np.frombuffer(locked.get_obj())[::-1], raw]
        with ChildProxy(lambda: views) as proxy:
            block.unlink()
            proxy.restart()
            proxy.apply_sync(lambda held: [view.fill(3) for view in held])
        say([view[0] for view in views])
    """
    assert run(script).said == [3, 3, 3]


@pytest.mark.extended
def test_tensors(tmp_path):
    import torch

    table = np.memmap(tmp_path / "table", float, "w+", shape=8)
    tensor = torch.zeros(8).share_memory_()
    views = [torch.from_numpy(table)[2::2], tensor[1:], tensor.numpy()[1:]]
    with ChildProxy(lambda: views) as proxy:
        table[2] = tensor[1] = 3
        assert proxy.apply_sync(lambda held: [float(view[0]) for view in held]) == [3, 3, 3]


def test_a_copy_on_write_map_is_refused_once_it_is_written_to(tmp_path):
    np.save(tmp_path / "table.npy", np.ones(4))
    table = np.load(tmp_path / "table.npy", "c")
    with ChildProxy(lambda: table) as proxy:
        proxy.live[0] = 2
        assert proxy.call_sync("tolist") == [2, 1, 1, 1] and table[0] == 1
    table[0] = 3
    with pytest.raises(SerializationError, match="copy-on-write.*copy()"):
        ChildProxy(lambda: table)
    with ChildProxy(lambda copied=table.copy(): copied) as proxy:  # noqa: B008
        assert proxy.live[0] == 3


@pytest.mark.parametrize(
    "view", [memoryview, lambda m: np.frombuffer(m, "u1"), (ctypes.c_uint8 * 8).from_buffer]
)
def test_what_has_no_file_is_refused_and_a_fork_shares_it(view):
    memory = mmap.mmap(-1, 8)
    held = view(memory)
    with pytest.raises(SerializationError, match='start="fork".*shared memory'):
        ChildProxy(lambda: held)
    with ChildProxy(lambda: held, backend=ProcessBackend(start="fork")) as proxy:
        memory[0] = 7
        assert proxy.live[0] == 7
