"""Objects that start processes of their own."""

import multiprocessing
import os
import subprocess
import sys

from remoteobj import (
    ChildProxy,
)
from tests.support.objects import Thing, hang
from tests.support.processes import (
    descendants,
)


def start_children(obj, daemon=False):
    process = multiprocessing.get_context("fork").Process(target=hang, daemon=daemon)
    process.start()
    os.posix_spawnp("sleep", ["sleep", "1000"], os.environ)
    obj.proxy = ChildProxy(Thing)
    assert obj.proxy.call_sync("echo", 1) == 1
    return descendants()


def start_grandchild(_):
    command = [sys.executable, "-c", "import time; time.sleep(1000)"]
    Thing.child = subprocess.Popen(command, creationflags=subprocess.DETACHED_PROCESS)
    return Thing.child.pid
