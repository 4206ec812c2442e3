"""Workers that are started while a module is being imported."""

import pytest

from tests.support.processes import run_script, start_script

pytestmark = pytest.mark.posix

HEADER = """
import os
from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, ProxyPool

with open("imports", "a") as file:
    file.write("x")
assert os.path.getsize("imports") < 10, "endless"

class Simulator:
    pass
"""


def failure(folder, script):
    with start_script(folder, script) as caller:
        _, errors = caller.communicate(timeout=50)
    assert caller.returncode == 1
    return errors


@pytest.mark.parametrize(
    ("line", "culprit"),
    [
        ("ChildProxy(Simulator)", "simulators"),
        ("ProxyPool(Simulator, 2)", "simulators"),
        ("AsyncBatch([Simulator] * 2)", "simulators"),
        ("ChildProxy(list).call_sync('append', Simulator())", "simulators"),
        ("import second", "second"),
    ],
)
def test_a_module_whose_workers_import_it_again_is_refused(tmp_path, line, culprit):
    (tmp_path / "simulators.py").write_text(HEADER + line)
    (tmp_path / "second.py").write_text("import simulators as s\ns.ChildProxy(s.Simulator)")
    errors = failure(tmp_path, "import simulators")
    assert f"importing the module {culprit!r} starts workers" in errors
    assert "endless" not in errors


def test_a_script_that_its_worker_imports_is_refused_until_it_is_guarded(tmp_path):
    line = "ChildProxy(lambda: __import__('script').Simulator()).close()"
    assert "rename the script" in failure(tmp_path, HEADER + line)
    assert run_script(tmp_path, f"{HEADER}if __name__ == '__main__': {line}") == ""


@pytest.mark.parametrize(
    ("line", "use"),
    [
        ("def start(): return ChildProxy(Simulator)", "s.start().close()"),
        ("shared = ChildProxy(Simulator, backend=ProcessBackend(start='fork'))", "s.shared.pid"),
        ("shared = ChildProxy(list)", "s.shared.call_sync('append', s.Simulator())"),
        ("shared = ChildProxy(list)", "s.ChildProxy(s.Simulator).close()"),
        ("shared = ChildProxy(lambda: [ChildProxy(list)])", "s.shared.pid"),
    ],
)
def test_a_module_may_start_workers_if_that_comes_to_an_end(tmp_path, line, use):
    (tmp_path / "simulators.py").write_text(HEADER + line)
    assert run_script(tmp_path, f"import simulators as s\n{use}\nprint('done')") == "done\n"
