"""Makes the class of the object that TRL gets in place of the real env.

TRL inspects an env's class. It offers each public method to the model as a tool, and makes the
tool's schema from the method's name, signature and docstring. So a generic proxy will not do. For
each class of env we make a subclass of `IsolatedEnv` that has the same name and the same public
methods. Each of those methods forwards its call to an `EnvDriver`.
"""

import inspect
import sys
import typing
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from remoteobj.compat._trl.driver import FAILED_NAME_IS_TAKEN, EnvDriver
from remoteobj.compat._trl.in_worker import CheckedParameter, EnvDescription, MethodDescription


class IsolatedEnv:
    """The base of each stand-in class. It forwards reads and writes of attributes.

    It has no public method, because TRL would offer such a method to the model as a tool.
    """

    __slots__ = "__weakref__", "_remoteobj_driver"
    _remoteobj_driver: EnvDriver  # The prefix keeps this from hiding an attribute of the env.

    def __init__(self, driver: EnvDriver) -> None:
        object.__setattr__(self, "_remoteobj_driver", driver)

    @property
    def failed(self) -> bool:
        """Whether the worker was lost in this rollout, which lasts until the next `reset`."""
        return self._remoteobj_driver.check_failed()

    def __getattr__(self, name: str) -> Any:
        return self._remoteobj_driver.read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._remoteobj_driver.write(name, value)

    def __dir__(self) -> list[str]:
        return list({"failed", *self._remoteobj_driver.attribute_names()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("an isolated env cannot be pickled or copied; send its factory instead")


# The stand-in classes that have been made, by `_class_key`. All envs of one class must get the
# same stand-in class, because TRL groups rewards by the env's exact type.
_stand_in_classes: dict[Hashable, type[IsolatedEnv]] = {}


def stand_in_class(description: EnvDescription, factory: object) -> type[IsolatedEnv]:
    """Return the stand-in class for an env that `factory` has built in a worker."""
    if "failed" in description.methods:
        raise TypeError(FAILED_NAME_IS_TAKEN)
    real_class = _find_real_class(description, factory)

    members: dict[str, Any] = {}
    for name, method in description.methods.items():
        members[name] = _make_method(name, method)
    members["__module__"] = description.module
    members["__doc__"] = description.doc
    members["__slots__"] = ()
    if real_class:
        members["__class__"] = property(lambda _: real_class)  # For `isinstance`.
    new_class = type(description.name, (IsolatedEnv,), members)

    key = _class_key(description, real_class)
    return _stand_in_classes.setdefault(key, new_class)


def _find_real_class(description: EnvDescription, factory: object) -> type | None:
    """Return the env's real class, if this process has it without importing anything."""
    while isinstance(factory, partial):
        factory = factory.func
    module = sys.modules.get(description.module)
    found_in_module = getattr(module, description.name, None)
    for candidate in factory, found_in_module:
        if isinstance(candidate, type) and candidate.__name__ == description.name:
            return candidate
    return None


def _class_key(description: EnvDescription, real_class: type | None) -> Hashable:
    """Return a key that is equal for envs of the same class."""
    if real_class:
        return (real_class, *description.methods)

    # Different classes may share a name, so the key includes the methods' docstrings and type
    # hints. It leaves out their defaults, whose text may include an address in the worker.
    texts: list[str | None] = [description.module, description.name]
    for name, method in description.methods.items():
        texts.append(name)
        texts.append(method.routine.doc)
        for parameter in method.routine.parameters or ():
            if parameter.annotation:
                texts.append(parameter.annotation.text)
    return tuple(texts)


def _make_method(name: str, method: MethodDescription) -> Callable[..., Any]:
    """Return a function that looks like the env's method `name`, and calls it in the worker."""
    if method.routine.is_async:
        forward = _async_forwarder(name)
        function = _with_checked_arguments(forward, method.checked_parameters)
    else:
        function = _plain_forwarder(name)
    self_parameter = inspect.Parameter("_env", inspect.Parameter.POSITIONAL_ONLY)
    method.routine.copy_onto(function, method.function_name, method.qualified_name, self_parameter)

    # A worker lacks those names of the user's script that only quoted type hints use. So try again
    # here to resolve the hints.
    with suppress(Exception):
        namespace = vars(sys.modules[method.module])
        function.__annotations__ = typing.get_type_hints(function, namespace, include_extras=True)
    return function


def _plain_forwarder(name: str) -> Callable[..., Any]:
    handlers = {"reset": EnvDriver.reset, "get_reward": EnvDriver.score}
    handler = handlers.get(name, EnvDriver.use_tool)

    def forward(env: IsolatedEnv, /, *args: Any, **kwargs: Any) -> Any:
        return handler(env._remoteobj_driver, name, *args, **kwargs)

    return forward


def _async_forwarder(name: str) -> Callable[..., Any]:
    handlers = {"reset": EnvDriver.areset, "get_reward": EnvDriver.ascore}
    handler = handlers.get(name, EnvDriver.ause_tool)

    async def forward(env: IsolatedEnv, /, *args: Any, **kwargs: Any) -> Any:
        return await handler(env._remoteobj_driver, name, *args, **kwargs)

    return forward


class _Omitted:
    """The default of each optional parameter. The worker fills in the real default."""

    def __repr__(self) -> str:
        # A signature prints its defaults by `repr`, so this is a name in the compiled source.
        return "_remoteobj_omitted"


_OMITTED = _Omitted()


def _with_checked_arguments(
    forward: Callable[..., Any], checked_parameters: list[CheckedParameter]
) -> Callable[..., Any]:
    """Wrap `forward` in an `async def` that has the given parameters.

    Python refuses wrong arguments when a coroutine function is called, before anything is awaited.
    TRL puts such an error before the results of the coroutines. If only the worker refused the
    arguments, the model would therefore read its results in another order than without isolation.

    Only compiling gives a function real parameters. For `look(self, far=False)`, the source is:

        async def method(self, far=_remoteobj_omitted): return await _remoteobj_forward(self, far)
    """
    signature = _make_signature(checked_parameters)

    def forward_given_arguments(*values: Any) -> Any:
        """Take a value for each parameter, and pass on only those that the call gave."""
        bound = signature.bind_partial()
        for parameter, value in zip(signature.parameters.values(), values, strict=True):
            is_empty_star_args = parameter.kind is parameter.VAR_POSITIONAL and not value
            if value is not _OMITTED and not is_empty_star_args:
                bound.arguments[parameter.name] = value
        return forward(*bound.args, **bound.kwargs)

    names = ", ".join(signature.parameters)
    source = f"async def method{signature}: return await _remoteobj_forward({names})"
    namespace: dict[str, Any] = {
        "_remoteobj_forward": forward_given_arguments,
        repr(_OMITTED): _OMITTED,
    }
    exec(source, namespace)
    method: Callable[..., Any] = namespace["method"]
    return method


def _make_signature(checked_parameters: list[CheckedParameter]) -> inspect.Signature:
    parameters = []
    for checked in checked_parameters:
        parameter = inspect.Parameter(checked.name, checked.kind)
        if checked.has_default:
            parameter = parameter.replace(default=_OMITTED)
        parameters.append(parameter)
    return inspect.Signature(parameters)
