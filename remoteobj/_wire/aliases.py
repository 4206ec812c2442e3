"""The names that a script gives to types. Pickle would look for them in the worker's script."""

from typing import Any

from remoteobj._wire.script import MAIN_NAMES

_KINDS = "TypeAliasType", "NewType", "ParamSpec", "TypeVarTuple"


def is_alias(value: Any) -> bool:
    kind = type(value)
    if kind.__name__ not in _KINDS or kind.__module__ not in ("typing", "typing_extensions"):
        return False
    return value.__module__ in (*MAIN_NAMES, "typing")  # The last is that of `def f[**P]`.


def reduce_alias(alias: Any) -> Any:
    kind, name = type(alias), alias.__name__
    if kind.__name__ != "TypeAliasType":
        arguments = [alias.__supertype__] if kind.__name__ == "NewType" else []
        return _make, (alias.__module__, kind, [name, *arguments], {})
    if kind.__module__ != "typing":
        options = {"type_params": alias.__type_params__}
        return _make, (alias.__module__, kind, [name, alias.__value__], options)
    try:
        value = alias.__value__
    except NameError:  # It names what is imported only for type checkers.
        value = Any
    # The value comes last, for it may refer to the alias.
    parameters = [_STARS.get(type(p).__name__, "") + p.__name__ for p in alias.__type_params__]
    head, holder = name + (f"[{', '.join(parameters)}]" if parameters else ""), list[Any]()
    return _declare, (alias.__module__, name, head, holder), (holder, value), None, None, _fill


_STARS = {"TypeVarTuple": "*", "ParamSpec": "**"}


def _make(module: str, kind: Any, arguments: list[Any], options: dict[str, Any]) -> Any:
    """These take the name of their module from the code that makes them."""
    names = {"__name__": module, "kind": kind, "arguments": arguments, "options": options}
    return eval("kind(*arguments, **options)", names)


def _declare(module: str, name: str, head: str, holder: list[Any]) -> Any:
    exec(f"type {head} = _holder[0]", names := {"__name__": module, "_holder": holder})
    return names[name]


def _fill(alias: Any, state: tuple[list[Any], Any]) -> None:
    holder, value = state
    holder.append(value)
