"""`by_name`: a call of something that only the worker need be able to import."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from remoteobj._wire.exceptions import add_note


def by_name(name: str, /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """A factory that imports `name` where it runs, and calls it with these arguments.

    Like a `functools.partial`, it passes on further arguments, so it also serves for `apply`.

    Args:
        name: `"module:attribute"`. Either part may have dots.
        *args: Its first arguments.
        **kwargs: Its keyword arguments.

    Examples:
        >>> by_name("collections:Counter", "noon")()["o"]
        2
    """
    if not isinstance(name, str):
        raise TypeError(f'by_name() takes a text such as "gym:make", not {name!r:.80}')
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *attribute.split(".")]):
        raise ValueError(f'by_name() takes "module:attribute", such as "gym:make", not {name!r}')
    return ByName(module, attribute, args, kwargs)


class ByName:
    def __init__(
        self, module: str, attribute: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.module, self.__name__, self._args, self._kwargs = module, attribute, args, kwargs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name = f"{self.module}:{self.__name__}"
        try:
            function = attrgetter(self.__name__)(importlib.import_module(self.module))
        except Exception as error:
            add_note(error, f"Raised while importing {name!r} in {sys.executable}.")
            raise
        if not callable(function):
            raise TypeError(f"by_name() must name a function or a class, and {name!r} is neither")
        return function(*self._args, *args, **self._kwargs | kwargs)

    def __repr__(self) -> str:
        parts = [f"{self.module}:{self.__name__}", *self._args]
        keywords = (f"{key}={value!r}" for key, value in self._kwargs.items())
        return f"by_name({', '.join([*map(repr, parts), *keywords])})"
