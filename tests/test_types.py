import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.extended

SCRIPT = """
from typing import Any, assert_type
from remoteobj import ChildProxy, Future, LocalProxy, ProxyPool, Ref, Stream, lend

class Model:
    size: int
    def predict(self, text: str) -> float: return 0
    async def fetch(self) -> bytes: return b""

async def connect() -> Model: return Model()
def scaled(model: Model, by: int) -> list[int]: return [model.size * by]

proxy = ChildProxy(Model)
assert_type(proxy, ChildProxy[Model])
assert_type(ChildProxy(connect), ChildProxy[Model])
assert_type(LocalProxy(lambda: Model()).obj, Model)
assert_type(ProxyPool(Model, 2)[0].obj.predict("a"), float)
assert_type(proxy.apply(lambda model: model.size).result(), int)
assert_type(proxy.apply_sync(scaled, by=2), list[int])
assert_type(proxy.apply_sync(Model.fetch), bytes)
assert_type(proxy.with_options(timeout=1).live.predict("a"), float)
assert_type(lend(scaled)(Model(), 1), list[int])
assert_type(proxy.ref("x").result(), Ref)
assert_type(proxy.stream("x"), Stream)

def unchanged(old: ChildProxy) -> Future: return old.call("anything")

async def main() -> None:
    async with ProxyPool(Model, 2).lease() as leased:
        assert_type(await leased.live.fetch(), bytes)
    with ChildProxy(Model) as inside:
        assert_type(await inside.apply(scaled, 2), list[int])

proxy.obj.predict(5)
"""

# Ray leads on to torch and much else, which mypy takes minutes to read.
CONFIG = """
[mypy]
strict = True
follow_imports = silent
mypy_path = {root}

[mypy-ray.*]
follow_imports = skip
"""


@pytest.mark.timeout(180)
def test_a_users_script_is_checked(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "mypy.ini").write_text(CONFIG.format(root=ROOT))
    command = [sys.executable, "-m", "mypy", "script.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    (error,) = [line for line in output.splitlines() if "error:" in line]
    assert 'Argument 1 to "predict"' in error
