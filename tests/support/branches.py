import gc

import psutil

from remoteobj import AsyncBatch
from tests.support.compare import assert_same, fields
from tests.support.envs import TIME, echoes
from tests.support.processes import descendants, eventually, shared_maps


def assert_branches_are_exact(batch, choose, steps_before, most_steps, episodes=2):
    """Env 0 goes on from a snapshot through the ends of `episodes`; two copies must do the same."""
    source = batch[0]
    batch.reset(seed=3)
    for _ in range(steps_before):
        source.step([choose(source.last)])
    with source.snapshot() as snapshot:
        first, actions, expected = source.last, [], []
        while sum(step.dones[0] for step in expected) < episodes:
            assert len(expected) < most_steps
            actions.append(choose(source.last))
            expected.append(source.step(actions[-1:]))
        batch.restore(snapshot)
    for copy in batch:
        results = [copy.last, *(copy.step([action]) for action in actions)]
        for ours, theirs in zip(results, [first, *expected], strict=True):
            assert_same(fields(ours) | {"ids": 0}, fields(theirs) | {"ids": 0})


def check_a_chain_leaks_nothing(length):
    def usage():
        gc.collect()
        worker = psutil.Process(batch.envs[0].pid)
        processes = psutil.Process(), worker, worker.parent()
        assert eventually(lambda: len(descendants()) == 2)
        batch.snapshot().close()  # Which also forgets the workers that have ended.
        descriptors = [each.num_fds() for each in processes]
        return descriptors, shared_maps(), [each.memory_info().rss for each in processes]

    with AsyncBatch(echoes(10**6, quiet=True)) as batch:
        batch.reset()
        usages = []
        for links in 10, length:
            for _ in range(links):
                with batch.snapshot() as snapshot:
                    batch.restore(snapshot)
                batch.step([0])
            usages.append(usage())
        assert batch.last.obs[0, TIME] == 10 + length
    before, after = usages
    assert all(new <= old + 2 for old, new in zip(before[0], after[0], strict=True))
    assert after[1] == before[1]
    assert all(new < old + 3 * 2**20 for old, new in zip(before[2], after[2], strict=True))
