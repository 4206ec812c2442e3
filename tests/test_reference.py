"""Every public name and argument is documented, and is in the manual's reference."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from functools import cached_property

import pytest

import remoteobj.compat
from tests.support.processes import ROOT
from tools import reference

pytestmark = pytest.mark.extended

COMPAT = [each.name for each in pkgutil.iter_modules(remoteobj.compat.__path__)]
MODULES = ["remoteobj", *(f"remoteobj.compat.{name}" for name in COMPAT if name[0] != "_")]


def is_ours(value):
    return value.__module__.startswith("remoteobj")


def doc_with_twin(cls, name):
    """One that begins by naming another method has the arguments of that."""
    doc = inspect.getdoc(getattr(cls, name))
    twin = re.match(r"(?:Like )?`(\w+)`, ", doc or "")
    return doc + doc_with_twin(cls, twin[1]) if twin else doc


def public_things():
    """Each name, with its docstring and the function whose arguments that must explain."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                yield path, value.__doc__, value
                continue
            is_made = module is not remoteobj or re.search(r".(Batch|Backend|Pool|Proxy)$", name)
            yield path, value.__doc__, value.__init__ if is_made else None
            ours = filter(is_ours, value.__mro__[::-1])
            members = {own: member for cls in ours for own, member in vars(cls).items()}
            for own, member in members.items():
                # What overrides another library's is documented there.
                is_override = any(hasattr(cls, own) for cls in value.__mro__ if not is_ours(cls))
                if own[0] == "_" or is_override:
                    continue
                if inspect.isfunction(member):
                    yield f"{path}.{own}", doc_with_twin(value, own), member
                elif isinstance(member, property | cached_property):
                    yield f"{path}.{own}", member.__doc__, None


def test_every_name_and_argument_has_a_docstring():
    missing = []
    for path, doc, function in public_things():
        names = inspect.signature(function).parameters.keys() - {"self"} if function else ()
        words = re.findall(r"`\**(\w+)|^ *\**(\w+):", doc or "", re.MULTILINE)
        if lacking := (set(names).difference(*words) if doc else "everything"):
            missing.append(f"{path}: {lacking}")
    assert not missing, "\n".join(missing)


def test_the_reference_is_up_to_date():
    is_current = reference.PAGE.read_text("utf-8") == reference.render()
    assert is_current, "docs/reference.md is stale: run `make reference`"


def test_the_reference_has_every_name():
    listed = set(re.findall(r"^#+ `(.*)`$", reference.PAGE.read_text("utf-8"), re.MULTILINE))
    assert {path for path, _, _ in public_things() if not is_listed(path, listed)} == set()


@pytest.mark.timeout(180)
def test_the_manual_builds_with_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    assert (tmp_path / "reference.html").exists()


def is_listed(path, listed):
    path = path.removeprefix("remoteobj.")
    owner, _, member = path.rpartition(".")
    owners = [owner, reference.SHARES_MEMBERS_WITH.get(owner, owner)]
    headings = [f"{each.rpartition('.')[2]}.{member}" for each in owners]
    return not listed.isdisjoint([path, *headings])
