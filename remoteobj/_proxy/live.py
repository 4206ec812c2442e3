"""`Live`: the base class of the stand-ins that `proxy.live` and its results are.

A stand-in turns each use of itself into a command to the real object. This module has what every
stand-in does: attributes, copying, pickling and `repr`. `live_classes.py` makes a subclass for each
class in the worker, and adds that class's methods and operators.
"""

import copy
import operator
import sys
from typing import Any, ClassVar

from remoteobj._errors import RemoteObjError
from remoteobj._host.describing import Description, describe_routine
from remoteobj._host.operations import itself
from remoteobj._proxy import live_protocols
from remoteobj._proxy.base import BaseProxy
from remoteobj._proxy.blocks import Block
from remoteobj._proxy.holds import Hold, Reference
from remoteobj._proxy.live_arguments import lend_files_in
from remoteobj._proxy.live_commands import forget_methods, operate, run
from remoteobj._wire.cloudpickle_internals import is_pickling_for_worker

# Attributes that begin like this are never read from the worker. Libraries that look for them
# expect something of their own process, such as the address of an array's memory.
_NOT_FORWARDED = (
    "__array",
    "__arrow",
    "__cuda_array",
    "__dlpack",
    "__torch",
    "__wrapped__",
    "_ipython_",
    "_repr_",
)


class LiveClass(type):
    """The metaclass of stand-ins, which gives each stand-in class two names.

    Python code reads `__name__`, and gets the name of the real class. Compiled code that refuses a
    stand-in bypasses this property, and puts the name that the class was created with into its
    error. So that name includes the remedy: see `make_class`.
    """

    @property
    def __name__(cls) -> str:  # type: ignore[override]
        return cls.__qualname__


class Live(Reference, metaclass=LiveClass):
    """A stand-in. Its own names are long, so that they hide no attribute of the real object."""

    __slots__ = "__weakref__", "_remoteobj_blocks", "_remoteobj_loop", "_remoteobj_proxy"
    _remoteobj_description: ClassVar[Description]  # Describes the real object's class.
    _remoteobj_proxy: BaseProxy  # Sends the commands.
    _remoteobj_blocks: list[Block]  # The open `with` blocks over this stand-in.
    _remoteobj_loop: Block | None  # The `for` block, if this stand-in is a loop's iterator.

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Serve `type(value)(items)`, by which local code rebuilds a container.

        Stand-ins themselves are made by `make_stand_in`.
        """
        return live_protocols.build_local(cls._remoteobj_description, args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return live_protocols.class_for(sys._getframe(1), self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_NOT_FORWARDED) and name != "__array_priority__":
            raise AttributeError(name)
        if name == "__signature__" and callable(self):
            proxy = self._remoteobj_proxy
            routine = proxy._run("apply", "describe_routine", (describe_routine,), {})
            return routine.signature()
        return run(self, "read", name, (), {})

    def __setattr__(self, name: str, value: Any) -> None:
        proxy = self._remoteobj_proxy
        if proxy._worker.is_remote:
            value = lend_files_in(value)
        forget_methods(type(self), (name,))
        may_create = True
        proxy._run("set", name, (value, may_create), {})

    def __deepcopy__(self, memo: Any) -> Any:
        proxy = self._remoteobj_proxy
        value = proxy._run("apply", "deepcopy", (itself,), {})
        if proxy._worker.is_remote:  # Pickling has made a copy already.
            return value
        return copy.deepcopy(value, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Our own pickles refer to the real object. Any other pickle gets a copy of the object."""
        if is_pickling_for_worker(sys._getframe(1)):
            return self._remoteobj_proxy._reduce_to_object()
        # This unpickles as `[the_copy][0]`, which works without remoteobj.
        return operator.getitem, ([copy.deepcopy(self)], 0)

    def __repr__(self) -> str:
        try:
            return operate(self, "__repr__")  # type: ignore[no-any-return]
        except (RemoteObjError, RuntimeError):  # Tracebacks and debuggers must get something.
            return f"<live {type(self).__name__}, out of reach>"

    def __copy__(self) -> Any:
        return operate(self, "__copy__")

    def __bool__(self) -> bool:
        return operate(self, "__bool__")  # type: ignore[no-any-return]

    def _remoteobj_hold(self) -> Hold | None:
        return self._remoteobj_proxy._remoteobj_hold()

    def _remoteobj_owner(self) -> BaseProxy:
        return self._remoteobj_proxy


def make_stand_in(live_class: type, proxy: BaseProxy, loop: Block | None = None) -> Any:
    """Return a new instance of `live_class`, whose commands go through `proxy`."""
    # Calling the class would build a local container, and assignments would go to the worker.
    stand_in: Any = object.__new__(live_class)
    object.__setattr__(stand_in, "_remoteobj_proxy", proxy)
    object.__setattr__(stand_in, "_remoteobj_blocks", [])
    object.__setattr__(stand_in, "_remoteobj_loop", loop)
    return stand_in
