"""Makes a stand-in class from the description of a class in the worker.

Python looks special methods up on the class, and `callable`, `isinstance` and `inspect` look at the
class too. So one class with every method would give wrong answers. Instead, each class in the
worker gets a subclass of `Live` that has the same name, methods and operators, and no others.
"""

from collections.abc import Callable
from typing import Any

from remoteobj._host.describing import Description
from remoteobj._proxy import live_protocols, live_syntax
from remoteobj._proxy.live import Live, LiveClass
from remoteobj._proxy.live_commands import run, run_async


def make_class(description: Description) -> type:
    """Return a new stand-in class for the described class."""
    members: dict[str, Any] = live_syntax.members_for(description)
    for name, routine in description.methods.items():
        method = _make_method(name, routine.is_async)
        routine.copy_onto(method, name, f"{description.name}.{name}")
        members[name] = method
    members |= live_protocols.members_for(description)

    is_callable = "__call__" in description.special_names
    if is_callable:
        members["__call__"] = _make_method("", description.is_async)
    if is_callable or description.name == "module":
        # Each function, class or module has its own docstring, which is not that of its type.
        members["__module__"] = _PerInstanceText(description.module, "__module__")
        members["__doc__"] = _PerInstanceText(description.doc or "", "__doc__")
    else:
        members["__module__"] = description.module
        members["__doc__"] = description.doc
    members["__slots__"] = ()
    members["__qualname__"] = description.name
    members["_remoteobj_description"] = description

    name_for_compiled_code = f"live {description.name} (try copy.deepcopy)"
    live_class = LiveClass(name_for_compiled_code, (Live,), members)
    for abstract_class in description.abstract_classes:
        abstract_class.register(live_class)  # type: ignore[attr-defined]
    return live_class


def _make_method(path: str, is_async: bool) -> Callable[..., Any]:
    """Return a method that calls `path` in the worker. An empty path calls the object itself."""

    def method(self: Live, /, *args: Any, **kwargs: Any) -> Any:
        return run(self, "invoke", path, args, kwargs)

    async def async_method(self: Live, /, *args: Any, **kwargs: Any) -> Any:
        return await run_async(self, "invoke_async", path, args, kwargs)

    return async_method if is_async else method


class _PerInstanceText(str):
    """The `__doc__` or `__module__` of a stand-in class, which each instance reads from the worker.

    It is a descriptor and also a string, because Python reads a class's `__module__` straight from
    the class's dictionary.
    """

    _attribute: str

    def __new__(cls, text_of_class: str, attribute: str) -> "_PerInstanceText":
        self = super().__new__(cls, text_of_class)
        self._attribute = attribute
        return self

    def __get__(self, stand_in: Live | None, owner: type) -> Any:
        if stand_in is None:
            return str(self)
        return run(stand_in, "read", self._attribute, (), {})
