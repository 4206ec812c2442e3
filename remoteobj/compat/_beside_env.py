"""What the drop-ins run in workers. Kept apart so that a worker need not import their libraries."""

from inspect import ismethod
from typing import Any

from remoteobj._host.paths import get_path, layers


def call(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike a batch's `call`, this attaches no meaning to names such as `load`."""
    return get_path(env, name)(*args, **kwargs)


def call_or_get(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    found = get_path(env, name)
    return found(*args, **kwargs) if callable(found) else found


def get_all(env: Any, *names: str) -> list[Any]:
    return [get_path(env, name) for name in names]


def is_wrapped(env: Any, wrapper_name: str) -> bool:
    wrappers = layers(env)[:-1]
    return any(full_name(cls) == wrapper_name for each in wrappers for cls in type(each).__mro__)


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def get_unless_method(env: Any, name: str) -> tuple[bool, Any]:
    """A method would arrive bound to a copy of its env, where calling it changes nothing."""
    found = get_path(env, name)
    return (True, None) if ismethod(found) else (False, found)
