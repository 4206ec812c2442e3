import gymnasium
import pytest

from remoteobj import LocalProxy
from tests.support.envs import Echo, OldGym


class Middle(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.value = "middle"


class Forwarding:
    """A wrapper in the style of old Gym: reads go through, writes do not."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


def wrapped():
    return gymnasium.wrappers.TimeLimit(Middle(Echo()), 10)


def test_the_outermost_layer_that_defines_a_name_wins(make_proxy):
    proxy = make_proxy(wrapped)
    proxy.set_sync("value", "changed")
    assert proxy.get_sync("env.value") == proxy.get_sync("value") == "changed"
    assert proxy.get_sync("unwrapped.value") == 0
    assert proxy.get_sync("inner.deep.level") == 1


def test_set_changes_what_a_wrapped_env_does(make_proxy):
    proxy = make_proxy(lambda: gymnasium.make("CartPole-v1"))
    proxy.call("reset", seed=0)
    proxy.set("x_threshold", 0.0)
    assert proxy.call_sync("step", 0)[2] is True


def test_set_passes_a_wrapper_that_only_forwards():
    env = OldGym()
    LocalProxy(lambda: Forwarding(Forwarding(env))).set_sync("length", 7)
    assert env.length == 7


def test_set_passes_a_read_only_forwarding_property():
    env = wrapped()
    LocalProxy(lambda: env).set_sync("render_mode", "ansi")
    assert env.unwrapped.render_mode == "ansi"


def test_create_uses_the_object_that_the_path_names():
    env = wrapped()
    proxy = LocalProxy(lambda: env)
    proxy.set_sync("outer", 1, create=True)
    proxy.set_sync("unwrapped.core", 2, create=True)
    proxy.set_sync("level", 3, create=True)
    assert (vars(env)["outer"], env.unwrapped.core, env.unwrapped.level) == (1, 2, 3)


def test_an_object_that_merely_holds_an_env_is_no_wrapper():
    class Trainer:
        def __init__(self):
            self.env = Echo()

    proxy = LocalProxy(Trainer)
    assert proxy.hasattr_sync("env.level") and not proxy.hasattr_sync("level")
    with pytest.raises(AttributeError):
        proxy.get_sync("level")


def test_a_wrapper_whose_class_also_names_the_inner_env():
    class Declared(Middle):
        env = None

    assert LocalProxy(lambda: Declared(Echo(env_id=7))).get_sync("id") == 7


@pytest.mark.parametrize("members", [{"__slots__": ("_target",)}, {"__dict__": "by property"}])
def test_paths_see_through_an_object_that_lends_anothers_dict(members):
    env = wrapped()
    forwarding = {"__getattr__": lambda _, name: getattr(env, name)}
    if "__dict__" in members:
        members = {"__dict__": property(lambda _: vars(env))}
    proxy = LocalProxy(type("Transparent", (), members | forwarding))
    proxy.set_sync("level", 6, create=True)
    assert proxy.get_sync("level") == env.unwrapped.level == 6


def test_a_computed_attribute_is_computed_once():
    class Counting:
        reads = 0

        def __getattr__(self, name):
            if name != "next":
                raise AttributeError(name)
            self.reads += 1
            return self.reads

    proxy = LocalProxy(Counting)
    assert [proxy.get_sync("next"), proxy.get_sync("next")] == [1, 2]


def test_a_path_follows_wrappers_that_change_between_commands(make_batch):
    class Plain(gymnasium.Wrapper):
        pass

    batch = make_batch([lambda: Plain(Middle(Echo()))])
    assert batch.get("value") == ["middle"]
    batch.apply(lambda env: setattr(env, "env", Plain(Echo())))
    assert batch.get("value") == [0]
    batch.apply(lambda env: setattr(env.env, "value", "gained"))
    assert batch.get("value") == ["gained"]
    batch.apply(lambda env: setattr(type(env), "value", "of the class"))
    assert batch.get("value") == ["of the class"]


def test_a_wrappers_property_that_raises_is_not_passed_over(make_batch):
    class Broken(gymnasium.Wrapper):
        @property
        def value(self):
            return self.misspelt

    class Derived(Broken):
        pass

    with pytest.raises(AttributeError, match="misspelt"):
        make_batch([lambda: Derived(Middle(Echo()))]).get("value")
