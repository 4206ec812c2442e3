"""Callers that break other libraries' workers."""

import pytest
from jupyter_client.manager import run_kernel

from tests.support.processes import run_script
from tests.support.scripts import EXPECTED, UNGUARDED

pytestmark = pytest.mark.extended


def test_a_caller_that_has_used_torchs_threads(tmp_path):
    source = """
        import torch, remoteobj
        from tests.support.envs import echoes
        torch.set_num_threads(2)
        def work(_=None):
            torch.set_num_threads(2)
            return int((torch.ones(500, 500) @ torch.ones(500, 500)).sum()), float(torch.rand(()))
        work()
        def make():
            assert torch.ones(1)
            return echoes()[0]()
        with remoteobj.AsyncBatch([make] * 2) as batch:
            (first, one), (second, other) = batch.apply(work)
        print(first == second == 500**3, one != other, torch.get_num_threads())
    """
    assert run_script(tmp_path, source) == "True True 2\n"


def test_a_notebook(tmp_path):
    output = []
    cell = "async with remoteobj.ChildProxy(lambda: 'ab') as p: print(await p.call('upper'))"
    with run_kernel(cwd=tmp_path) as kernel:
        for code in UNGUARDED.replace("START", "'fresh'"), cell:
            reply = kernel.execute_interactive(
                code, timeout=30, output_hook=lambda m: output.append(m["content"].get("text", ""))
            )
            assert reply["content"]["status"] == "ok", reply["content"]
    assert "".join(output) == EXPECTED + "AB\n"


def test_a_shared_tensor_stays_shared_and_no_other_becomes_so(tmp_path):
    source = """
        import torch, remoteobj
        shared, own = torch.zeros(2).share_memory_(), torch.zeros(2)
        with remoteobj.ChildProxy(lambda: [shared, own]) as proxy:
            shared[1] = own[1] = 5
            print(proxy.apply_sync(lambda both: [float(each[1]) for each in both]), own.is_shared())
    """
    assert run_script(tmp_path, source) == "[5.0, 0.0] False\n"


@pytest.mark.parametrize(("cores", "are_released"), [(2, True), (8, False)])
def test_torchs_idle_threads_are_released_if_cores_are_short(tmp_path, cores, are_released):
    source = f"""
        import os, time, torch, remoteobj
        from functools import partial
        from remoteobj._batch import advice
        from tests.support.envs import echoes
        from tests.support.processes import eventually
        advice.usable_cores = lambda: {cores}
        advice.thread_time = lambda: -time.monotonic()  # As if other threads were always busy.
        torch.set_num_threads(2)
        def policy():
            assert (torch.ones(300, 300) @ torch.ones(300, 300)).sum() == 300**3
            return len(os.listdir("/proc/self/task"))
        with remoteobj.AsyncBatch(echoes(10**6, 10**6), workers=1, use_caller=True) as batch:
            batch.reset()
            for _ in range(30):
                busy = policy()
                batch.step([partial(time.sleep, 0.005)] * 2)
            print(eventually(lambda: len(os.listdir("/proc/self/task")) < busy, 2))
    """
    assert run_script(tmp_path, source) == f"{are_released}\n"


@pytest.mark.matrix
@pytest.mark.parametrize("first_import", ["import torch", ""])
def test_torchs_stream_is_each_envs_own(tmp_path, first_import):
    source = f"""
        import sys, remoteobj
        {first_import}
        class Noisy:
            def reset(self, seed=None):
                return 0, {{}}
            def step(self, draws):
                import torch
                return 0, float(torch.rand(draws)[0]), False, False, {{}}
        def play(kind, **options):
            with kind([Noisy] * 3, **options) as batch:
                batch.reset(seed=[7, 7, 8])
                assert {bool(first_import)} or runs or "torch" not in sys.modules
                runs.append([batch.step([2] * 3).rewards.tolist() for _ in range(2)])
        runs = []
        play(remoteobj.SyncBatch)
        state = sys.modules["torch"].get_rng_state()
        play(remoteobj.SyncBatch)
        play(remoteobj.AsyncBatch, workers=1, use_caller=True)
        (a, b, c), (d, e, _) = runs[0]
        print(runs[0] == runs[1] == runs[2], c != a == b != d == e)
        print((sys.modules["torch"].get_rng_state() == state).all().item())
        from remoteobj._system.random_streams import torch_memory
        torch = sys.modules["torch"]
        images = set()
        for dtype in [torch.float32, torch.float64] * 2:  # The last two only take a waiting number.
            torch.randn(1, dtype=dtype)
            images.add(bytes(torch_memory(torch)))
        assert len(images) == 4
    """
    assert run_script(tmp_path, source) == "True True\nTrue\n"


@pytest.mark.release
def test_a_rank_of_torchs_spawn(tmp_path):
    source = """
        import torch.multiprocessing, remoteobj
        class Counter:
            def double(self, rank): return 2 * rank
        def train(rank):
            with remoteobj.ChildProxy(Counter) as proxy:
                print(proxy.live.double(rank + 1))
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train)
    """
    assert run_script(tmp_path, source) == "2\n"
