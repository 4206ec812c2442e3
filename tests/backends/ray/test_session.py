"""What is particular to Ray, on a single node."""

import os

import pytest
import ray

from remoteobj import AsyncBatch, CallTimeout, ChildProxy, RayBackend, SerializationError, lend
from tests.support.docs import snippets
from tests.support.envs import echoes
from tests.support.objects import Thing
from tests.support.processes import ROOT, eventually, finish, is_gone, start_script

pytestmark = pytest.mark.timeout(180)


def test_more_envs_than_cpus_start_and_are_released():
    ray.shutdown()
    ray.init(address="local", num_cpus=2, include_dashboard=False)
    with AsyncBatch(echoes(*[9] * 5), backend=RayBackend()) as batch:
        pids = {env.pid for env in batch.envs}
        assert len(pids) == 5
    assert eventually(lambda: all(map(is_gone, pids)))


def test_what_needs_interrupts_or_questions_is_refused():
    with pytest.raises(ValueError, match="Ray cannot interrupt"):
        ChildProxy(Thing, backend=RayBackend(), soft_timeout=1)
    with ChildProxy(Thing, backend=RayBackend()) as proxy:
        with pytest.raises(SerializationError, match="nothing can be lent"):
            proxy.call_sync("echo", lend(print))
        assert proxy.call_sync("echo", 1) == 1


def test_actor_options_pass_through():
    backend = RayBackend(num_cpus=1, runtime_env={"env_vars": {"FROM_OPTIONS": "yes"}})
    with ChildProxy(Thing, backend=backend) as proxy:
        assert proxy.apply_sync(lambda _: os.environ["FROM_OPTIONS"]) == "yes"
        assigned = proxy.apply_sync(lambda _: ray.get_runtime_context().get_assigned_resources())
        assert assigned == {"CPU": 1}
    assert eventually(
        lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]
    )


def test_bad_options_are_refused():
    for option in "max_restarts", "allow_out_of_order_execution", "max_pending_calls":
        with pytest.raises(ValueError, match=option):
            RayBackend(**{option: 1})
    with pytest.raises(ValueError, match="num_cpu"):
        ChildProxy(Thing, backend=RayBackend(num_cpu=1))


def test_a_request_that_cannot_be_placed_says_what_is_free():
    with pytest.raises(CallTimeout, match="asked for .*'unicorn': 1.* has .*'CPU'.* free"):
        ChildProxy(Thing, backend=RayBackend(resources={"unicorn": 1}, start_timeout=2))


def test_sessions(tmp_path):
    source = """
        import ray, remoteobj
        class Script:
            pass
        with remoteobj.ChildProxy(Script, backend=remoteobj.RayBackend()) as proxy:
            print(type(proxy.apply_sync(lambda obj: obj)) is Script)
        ray.shutdown()

        ray.init(address="local", num_cpus=3, include_dashboard=False)
        remoteobj.ChildProxy(Script, backend=remoteobj.RayBackend()).close()
        print(ray.cluster_resources()["CPU"])
        proxy = remoteobj.ChildProxy(Script, backend=remoteobj.RayBackend())
        ray.shutdown()
        print("Ray was shut down" in str(proxy.get("anything").exception()))
    """
    assert finish(start_script(tmp_path, source), 170)[0] == "True\n3.0\nTrue\n"


def test_exit_without_close_closes_the_object(tmp_path):
    source = f"""
        import remoteobj
        from tests.support.objects import Thing
        backend = remoteobj.RayBackend()
        proxy = remoteobj.ChildProxy(lambda: Thing("{tmp_path}/log"), backend=backend)
    """
    finish(start_script(tmp_path, source), 170)
    assert (tmp_path / "log").read_text() == "closed\n"


def test_the_snippet_in_the_docs(tmp_path):
    (snippet,) = snippets(ROOT / "docs" / "ray.md")
    assert finish(start_script(tmp_path, snippet + "print('finished')"), 170)[0] == "finished\n"


def test_actors_end_when_the_caller_is_killed(tmp_path):
    ray.shutdown()
    address = ray.init(address="local", include_dashboard=False).address_info["gcs_address"]
    source = """
        import remoteobj
        from tests.support.objects import hang
        proxy = remoteobj.ChildProxy(object, backend=remoteobj.RayBackend())
        print(proxy.pid, flush=True)
        proxy.apply_sync(hang)
    """
    with start_script(tmp_path, source, env={"RAY_ADDRESS": address}) as script:
        pid = int(script.stdout.readline())
        script.kill()
    assert eventually(lambda: is_gone(pid), 60)
