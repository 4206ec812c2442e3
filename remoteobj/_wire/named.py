"""`by_name`: a factory for something that only the worker has to be able to import."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from remoteobj._wire.exceptions import add_note


def by_name(name: str, /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Make a factory that imports `name` where it runs, and calls it with these arguments.

    Like a `functools.partial`, the factory passes on further arguments, so it also serves for
    `apply`.

    Args:
        name: The function or class, as `"module:attribute"`. Either side may have dots.
        *args: The first positional arguments for that function or class.
        **kwargs: The keyword arguments for that function or class.

    Examples:
        >>> by_name("collections:Counter", "noon")()["o"]
        2
    """
    if not isinstance(name, str):
        raise TypeError(f'by_name() takes a text such as "gym:make", not {name!r:.80}')
    module, _, attribute = name.partition(":")
    words = [*module.split("."), *attribute.split(".")]
    if not all(word.isidentifier() for word in words):
        raise ValueError(f'by_name() takes "module:attribute", such as "gym:make", not {name!r}')
    return ByName(module, attribute, args, kwargs)


class ByName:
    """The factory that `by_name` returns."""

    def __init__(
        self, module: str, attribute: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.module = module
        self.__name__ = attribute  # Error messages name a factory by this, as they do a function.
        self._args = args
        self._kwargs = kwargs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name = f"{self.module}:{self.__name__}"
        try:
            module = importlib.import_module(self.module)
            function = attrgetter(self.__name__)(module)
        except Exception as error:
            add_note(error, f"Raised while importing {name!r} in {sys.executable}.")
            raise
        if not callable(function):
            raise TypeError(f"by_name() must name a function or a class, and {name!r} is neither")
        return function(*self._args, *args, **(self._kwargs | kwargs))

    def __repr__(self) -> str:
        arguments = [repr(f"{self.module}:{self.__name__}")]
        arguments += [repr(value) for value in self._args]
        arguments += [f"{key}={value!r}" for key, value in self._kwargs.items()]
        return f"by_name({', '.join(arguments)})"
