"""What the drop-ins run in workers. Kept apart so that a worker need not import their libraries."""

import os
from contextlib import suppress
from inspect import ismethod
from typing import Any

from remoteobj._host.paths import get_path, has_path, layers, set_path
from remoteobj._host.verbs import close_object


class Borrowed:
    """Wraps an instance that the user made, and that is still theirs in the process `owner`."""

    def __init__(self, env: Any, owner: int) -> None:
        self.env, self.reset, self.step, self._owner = env, env.reset, env.step, owner

    def set_curriculum_parameters(self, data: Any) -> None:
        attribute(self.env, "set_curriculum_parameters")(data)

    def close(self) -> None:
        if os.getpid() != self._owner:
            close_object(self.env)


def attribute(env: Any, name: str) -> Any:
    """By the env's own `get_wrapper_attr`, or else as a dotted path."""
    with suppress(AttributeError):
        return env.get_wrapper_attr(name)
    return get_path(env, name)


def has_attribute(env: Any, name: str) -> bool:
    with suppress(AttributeError):
        attribute(env, name)
        return True
    return False


def set_attribute(env: Any, value: Any, name: str) -> None:
    if not has_path(env, name) and has_attribute(env, name):  # As in a `ChildEnv`.
        env.set_wrapper_attr(name, value)
    else:
        set_path(env, name, value, create=True)


def set_unwrapped(env: Any, value: Any, name: str) -> None:
    setattr(env.unwrapped, name, value)


def call_inner(wrapper: Borrowed, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return call(wrapper.env, name, *args, **kwargs)


def call(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike a batch's `call`, this attaches no meaning to names such as `load`."""
    return attribute(env, name)(*args, **kwargs)


def call_or_get(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    found = attribute(env, name)
    return found(*args, **kwargs) if callable(found) else found


def get_all(env: Any, *names: str) -> list[Any]:
    return [attribute(env, name) for name in names]


def is_wrapped(env: Any, wrapper_name: str) -> bool:
    wrappers = layers(env)[:-1]
    return any(full_name(cls) == wrapper_name for each in wrappers for cls in type(each).__mro__)


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def get_unless_method(env: Any, name: str) -> tuple[bool, Any]:
    """A method would arrive bound to a copy of its env, where calling it changes nothing."""
    found = attribute(env, name)
    return (True, None) if ismethod(found) else (False, found)
