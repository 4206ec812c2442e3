"""Local code gets the right answer from a live value, or an error that names the remedy."""

import collections
import copy
import dataclasses
import decimal
import json
import operator
import pickle
from collections.abc import Mapping, Sequence, Set

import numpy as np
import pytest

from remoteobj import ChildProxy


@dataclasses.dataclass(frozen=True)
class Place:
    name: str
    tags: tuple = ()


class Label(str):
    pass


class Values:
    def __init__(self):
        self.config = {"rate": 1, "layers": [2, 3]}
        self.items = [1, 2]
        self.letters = {"a"}
        self.array = np.arange(3.0)
        self.place = Place("hall")
        self.label = Label("red")
        self.owner = self


def matched(value):
    match value:
        case {"absent": _}:
            return "absent"
        case {"rate": rate, "layers": [first, *_]}:
            return rate, first
        case Place(name):
            return name


def extended(mine, other):
    alias = mine
    mine += other
    return alias


def united(mine, other):
    alias = mine
    mine |= other
    return alias


def filled(array):
    np.add(array, 1, out=array)
    np.copyto(array[:1], 9)
    return array.tolist()


USES = {
    "match": lambda v: (matched(v.config), matched(v.place)),
    "abstract classes": lambda v: [
        [isinstance(each, cls) for cls in (Mapping, Sequence, Set)]
        for each in (v.config, v.items, v.letters, v.place)
    ],
    "isinstance": lambda v: (
        isinstance(v.config, dict),
        isinstance(v.items, dict | tuple),
        isinstance(v.array, np.ndarray),
        isinstance(v.place, Place),
        v.place.__class__ is Place,
        type(v.place).__name__,
    ),
    "is": lambda v: (v.items is v.items, v.owner.owner is v, v.items is v.config["layers"]),
    "Counter": lambda v: collections.Counter(v.config),
    "dict": lambda v: {**v.config}.keys(),
    "+": lambda v: ([0] + v.items, v.items + [3], {"b"} | v.letters == {"a", "b"}),  # noqa: RUF005
    "+=": lambda v: (extended([0], v.items), extended(np.ones(3), v.array).tolist()),
    "|=": lambda v: (sorted(united({"b"}, v.letters)), united({}, v.config)),
    "ufuncs": lambda v: (np.sqrt(v.array), np.ones(3) @ v.array, np.add.reduce(v.array)),
    "array functions": lambda v: (np.stack([v.array, np.ones(3)]), filled(v.array)),
    "bytes": lambda v: bytes(v.array),
    "hash": lambda v: ({Place("hall"): "found"}.get(v.place), v.label in {"red"}),
    "dataclasses": lambda v: dataclasses.asdict(v.place),
    "pickle": lambda v: pickle.loads(pickle.dumps({"saved": v.config})),
    "copies": lambda v: (copy.copy(v.items).append(3), copy.deepcopy(v.config), v.items),
    "rebuilding": lambda v: type(v.items)(range(2)),
}


def test_local_code_gets_the_local_answer(make_proxy):
    live, local = make_proxy(Values).live, Values()
    for name, use in USES.items():
        assert repr(use(live)) == repr(use(local)), name


def test_a_pickle_of_a_live_value_outlasts_its_worker():
    with ChildProxy(Values) as proxy:
        saved = pickle.dumps(proxy.live.config)
    assert pickle.loads(saved) == Values().config and b"remoteobj" not in saved


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("config", json.dumps),
        ("items", lambda items: json.dumps(items, default=str)),
        ("items", lambda items: operator.add([0], items)),
        ("items", lambda items: list.copy(items)),
        ("place", lambda place: type(place)("attic")),
    ],
)
def test_any_other_use_is_an_error_whose_remedy_works(name, use):
    with ChildProxy(Values) as proxy:
        value = getattr(proxy.live, name)
        with pytest.raises(TypeError, match=r"copy\.deepcopy"):
            use(value)
        assert use(copy.deepcopy(value)) == use(getattr(Values(), name))


def test_a_live_class_is_asked_about_its_instances(make_proxy):
    module = make_proxy(lambda: decimal).live
    context = module.getcontext()
    assert context is module.getcontext() and isinstance(context, module.Context)
    assert not isinstance(1, module.Context) and issubclass(module.Context, module.Context)
    assert module.Context.__doc__ == decimal.Context.__doc__ and module.__doc__ == decimal.__doc__
