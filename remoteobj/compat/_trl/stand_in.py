"""A class in which TRL finds the name, the tools and the schemas of one that is in a worker."""

import inspect
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from remoteobj.compat._trl.driver import NAME_IS_TAKEN, Rollouts
from remoteobj.compat._trl.in_worker import EnvClass, Method, Parameter


class IsolatedEnv:
    """Has no public method of its own, because TRL would offer that to the model as a tool."""

    __slots__ = "__weakref__", "_remoteobj_rollouts"
    _remoteobj_rollouts: Rollouts

    def __init__(self, rollouts: Rollouts) -> None:
        object.__setattr__(self, "_remoteobj_rollouts", rollouts)

    @property
    def failed(self) -> bool:
        """Whether the worker was lost in this rollout, which lasts until the next `reset`."""
        return self._remoteobj_rollouts.has_failed()

    def __getattr__(self, name: str) -> Any:
        return self._remoteobj_rollouts.read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._remoteobj_rollouts.write(name, value)

    def __dir__(self) -> list[str]:
        return list({"failed", *self._remoteobj_rollouts.names()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("an isolated env cannot be pickled or copied; send its factory instead")


_classes: dict[object, type[IsolatedEnv]] = {}


def look_alike(env: EnvClass, factory: object) -> type[IsolatedEnv]:
    """Return one class for all envs of the same class, because TRL sorts rewards by exact type."""
    if "failed" in env.methods:
        raise TypeError(NAME_IS_TAKEN)
    original = _find_original(env, factory)
    members: dict[str, Any] = {name: _method(name, each) for name, each in env.methods.items()}
    members |= {"__module__": env.module, "__doc__": env.doc, "__slots__": ()}
    if original:
        members["__class__"] = property(lambda _: original)  # For `isinstance`.
    key = (original, *env.methods) if original else _likeness(env)
    return _classes.setdefault(key, type(env.name, (IsolatedEnv,), members))


def _find_original(env: EnvClass, factory: object) -> type | None:
    """The env's own class, if this process has it without importing anything."""
    while isinstance(factory, partial):
        factory = factory.func
    for each in factory, getattr(sys.modules.get(env.module), env.name, None):
        if isinstance(each, type) and each.__name__ == env.name:
            return each
    return None


def _likeness(env: EnvClass) -> object:
    """Tells apart classes that share a name. Defaults are left out, for they may show addresses."""
    texts: list[str | None] = [env.module, env.name]
    for name, method in env.methods.items():
        hints = [each.annotation for each in method.routine.parameters or ()]
        texts += [name, method.routine.doc, *(hint.text for hint in hints if hint)]
    return tuple(texts)


def _method(name: str, method: Method) -> Callable[..., Any]:
    function: Any
    if method.routine.is_async:
        function = _with_checked_arguments(_async_forwarder(name), method.checked_parameters)
    else:
        function = _plain_forwarder(name)
    own = inspect.Parameter("_env", inspect.Parameter.POSITIONAL_ONLY)
    method.routine.copy_onto(function, method.own_name, method.qualified_name, own)
    with suppress(Exception):  # A worker lacks the script's names that only quoted hints use.
        names = vars(sys.modules[method.module])
        function.__annotations__ = typing.get_type_hints(function, names, include_extras=True)
    return function  # type: ignore[no-any-return]


def _plain_forwarder(name: str) -> Callable[..., Any]:
    handlers = {"reset": Rollouts.reset, "get_reward": Rollouts.score}
    handler = handlers.get(name, Rollouts.use_tool)

    def forward(env: IsolatedEnv, /, *args: Any, **kwargs: Any) -> Any:
        return handler(env._remoteobj_rollouts, name, *args, **kwargs)

    return forward


def _async_forwarder(name: str) -> Callable[..., Any]:
    handlers = {"reset": Rollouts.areset, "get_reward": Rollouts.ascore}
    handler = handlers.get(name, Rollouts.ause_tool)

    async def forward(env: IsolatedEnv, /, *args: Any, **kwargs: Any) -> Any:
        return await handler(env._remoteobj_rollouts, name, *args, **kwargs)

    return forward


class _Omitted:
    """The default of each optional parameter. The real default is filled in by the worker."""

    def __repr__(self) -> str:
        return "_remoteobj_omitted"


def _with_checked_arguments(
    forward: Callable[..., Any], checked_parameters: list[Parameter]
) -> Callable[..., Any]:
    """Wrap `forward` in an `async def` that has the given parameters.

    Python refuses wrong arguments when a coroutine function is called, before anything is awaited.
    TRL puts such an error before the results of the coroutines, so the model would read its results
    in another order if the worker refused them. Only compiling gives a function real parameters.
    """
    omitted = _Omitted()
    parameters = []
    for name, kind, has_default in checked_parameters:
        default = omitted if has_default else inspect.Parameter.empty
        parameters.append(inspect.Parameter(name, kind, default=default))
    signature = inspect.Signature(parameters)

    def forward_given(*values: Any) -> Any:
        bound = signature.bind_partial()
        for parameter, value in zip(parameters, values, strict=True):
            is_empty_star_args = parameter.kind is parameter.VAR_POSITIONAL and not value
            if value is not omitted and not is_empty_star_args:
                bound.arguments[parameter.name] = value
        return forward(*bound.args, **bound.kwargs)

    names = ", ".join(signature.parameters)
    source = f"async def method{signature}: return await _remoteobj_forward({names})"
    namespace: dict[str, Any] = {"_remoteobj_forward": forward_given, repr(omitted): omitted}
    exec(source, namespace)
    return namespace["method"]  # type: ignore[no-any-return]
