"""A class in which TRL finds the name, the tools and the schemas of one that is in a worker."""

import inspect
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from remoteobj.compat._beside_tools import EnvClass, Method
from remoteobj.compat._rollouts import Rollouts


class IsolatedEnv:
    """Has no public name of its own, for TRL would offer that to the model."""

    __slots__ = "__weakref__", "_remoteobj_rollouts"
    _remoteobj_rollouts: Rollouts

    def __init__(self, rollouts: Rollouts) -> None:
        object.__setattr__(self, "_remoteobj_rollouts", rollouts)

    def __getattr__(self, name: str) -> Any:
        return self._remoteobj_rollouts.read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._remoteobj_rollouts.ask(lambda proxy: proxy.apply_sync(setattr, name, value))

    def __dir__(self) -> list[str]:
        names = self._remoteobj_rollouts.ask(lambda proxy: proxy.apply_sync(dir))
        return names if isinstance(names, list) else dir(type(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("an isolated env cannot be pickled or copied; send its factory instead")


_classes: dict[object, type[IsolatedEnv]] = {}


def look_alike(env: EnvClass, factory: object) -> type[IsolatedEnv]:
    """The same one for envs of the same class, because TRL sorts rewards by exact type."""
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
    function: Any = _forwarder(name, method.routine.is_async)
    signature = method.routine.signature()
    own = inspect.Parameter("_env", inspect.Parameter.POSITIONAL_ONLY)
    function.__signature__ = signature.replace(parameters=[own, *signature.parameters.values()])
    function.__name__ = function.__qualname__ = method.own_name
    function.__doc__ = method.routine.doc
    hints = {each.name: each.annotation for each in signature.parameters.values()}
    hints["return"] = signature.return_annotation
    function.__annotations__ = {n: hint for n, hint in hints.items() if hint is not signature.empty}
    with suppress(Exception):  # A worker lacks the script's names that only quoted hints use.
        names = vars(sys.modules[method.module])
        function.__annotations__ = typing.get_type_hints(function, names, include_extras=True)
    return function  # type: ignore[no-any-return]


def _forwarder(name: str, is_async: bool) -> Callable[..., Any]:
    def reset(env: IsolatedEnv, /, *args: Any, **kwargs: Any) -> Any:
        return env._remoteobj_rollouts.reset(*args, **kwargs)

    def get_reward(env: IsolatedEnv, /, *args: Any, **kwargs: Any) -> Any:
        return env._remoteobj_rollouts.score(lambda proxy: proxy.call_sync(name, *args, **kwargs))

    async def await_reward(env: IsolatedEnv, /, *args: Any, **kwargs: Any) -> Any:
        rollouts = env._remoteobj_rollouts
        return await rollouts.await_score(lambda proxy: proxy.call(name, *args, **kwargs))

    # TRL runs plain tools one after another, and all coroutines together.
    async def tool(env: IsolatedEnv, /, *args: Any, **kwargs: Any) -> Any:
        return await env._remoteobj_rollouts.use_tool(name, *args, **kwargs)

    if name == "get_reward":
        return await_reward if is_async else get_reward
    return reset if name == "reset" else tool
