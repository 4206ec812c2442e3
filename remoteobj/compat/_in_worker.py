"""The functions that the drop-ins run on an env, in its worker.

A worker imports the module of each function that it is sent. These functions have a module of their
own so that workers need not import a drop-in's library, which may import torch.
"""

import os
from contextlib import suppress
from inspect import ismethod
from typing import Any, NamedTuple

from remoteobj._host.paths import get_path, has_path, layers, set_path
from remoteobj._host.verbs import close_object

# Reading attributes


def get_attribute(env: Any, name: str) -> Any:
    """Read an attribute by the env's own `get_wrapper_attr`, or else as a dotted path."""
    with suppress(AttributeError):
        return env.get_wrapper_attr(name)
    return get_path(env, name)


def has_attribute(env: Any, name: str) -> bool:
    try:
        get_attribute(env, name)
    except AttributeError:
        return False
    return True


class ValueOrMethod(NamedTuple):
    """An attribute as `get_unless_method` found it."""

    is_method: bool
    value: Any  # `None` for a method.


def get_unless_method(env: Any, name: str) -> ValueOrMethod:
    """Read an attribute, but leave a method in the worker.

    A method would arrive bound to a copy of its env, where calling it changes nothing.
    """
    value = get_attribute(env, name)
    if ismethod(value):
        return ValueOrMethod(is_method=True, value=None)
    return ValueOrMethod(is_method=False, value=value)


class EnvInterface(NamedTuple):
    """The attributes of a Gymnasium env that a drop-in copies when it is built."""

    observation_space: Any
    action_space: Any
    metadata: Any
    render_mode: Any


def get_env_interface(env: Any) -> EnvInterface:
    return EnvInterface(
        observation_space=get_attribute(env, "observation_space"),
        action_space=get_attribute(env, "action_space"),
        metadata=get_attribute(env, "metadata"),
        render_mode=get_attribute(env, "render_mode"),
    )


# Writing attributes. `value` comes before `name`, as `DropInBatch.apply_setting` passes them.


def set_attribute(env: Any, value: Any, name: str) -> None:
    """Set an attribute on the wrapper or env that has it. If none has it, create it."""
    if not has_path(env, name) and has_attribute(env, name):
        # Only the env's own `get_wrapper_attr` finds the attribute, as in a `ChildEnv`.
        env.set_wrapper_attr(name, value)
    else:
        set_path(env, name, value, create=True)


def set_unwrapped(env: Any, value: Any, name: str) -> None:
    setattr(env.unwrapped, name, value)


# Calling methods


def call(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method. Unlike a batch's `call`, this attaches no meaning to names such as `load`."""
    method = get_attribute(env, name)
    return method(*args, **kwargs)


def call_or_get(env: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call an attribute if it is callable, and otherwise return it, as Gymnasium's `call` does."""
    value = get_attribute(env, name)
    if callable(value):
        return value(*args, **kwargs)
    return value


# Stable-Baselines3's `env_is_wrapped`


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def is_wrapped(env: Any, wrapper_name: str) -> bool:
    """Whether any wrapper of the env is an instance of the class that has this `full_name`."""
    wrappers = layers(env)[:-1]  # The last layer is the env itself.
    for wrapper in wrappers:
        for cls in type(wrapper).__mro__:
            if full_name(cls) == wrapper_name:
                return True
    return False


# torch-ac's `ParallelEnv`


class UserOwnedEnv:
    """Wraps an env that the user built, so that a batch closes only its copies of that env.

    `ParallelEnv` takes instances, not factories. In the process `owner_pid`, `env` is the user's
    own instance and must stay open. In any other process it is a copy.
    """

    def __init__(self, env: Any, owner_pid: int) -> None:
        self.env = env
        self._owner_pid = owner_pid
        # Hot path: the batch calls the env's own methods, with no forwarding method between.
        self.reset = env.reset
        self.step = env.step

    def set_curriculum_parameters(self, data: Any) -> None:
        call(self.env, "set_curriculum_parameters", data)

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            close_object(self.env)


def call_user_env(wrapper: UserOwnedEnv, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method of the user's env, even if the wrapper has a method of that name."""
    return call(wrapper.env, name, *args, **kwargs)
