"""The private parts of other libraries that we rely on.

If a test here fails after an upgrade, that part has moved. Its class names the module to change.
The private parts of torch are tested in test_tensors.py.
"""

import copy
import ctypes
import importlib
import mmap
import multiprocessing
import multiprocessing.reduction
import os
import pickle
import sys
import tempfile
from contextlib import closing
from io import BytesIO
from types import FunctionType

import cloudpickle
import gymnasium
import numpy as np
import pytest

from remoteobj._inherit.contents import name_of
from remoteobj._inherit.registries import is_importing
from remoteobj._wire import arrays, cloudpickle_internals, multiprocessing_internals, portable
from remoteobj._wire.serialize import dumps_carefully

SCALE = 3


def cloudpickles_reduction(value):
    return cloudpickle.Pickler(BytesIO()).reducer_override(value)


class TestCloudpickleInternals:
    def test_a_function_is_rebuilt_over_other_globals(self):
        offset = 1

        def scale(x=2):
            return x * SCALE + offset

        parts = cloudpickle_internals.split_function(cloudpickles_reduction(scale))
        assert parts.used_globals == {"SCALE": 3}
        assert parts.module_attributes["__name__"] == __name__
        namespace = {"SCALE": 10}
        rebuilt = parts.make(*parts.arguments_with(namespace))
        parts.set_state(rebuilt, parts.state)
        assert rebuilt.__globals__ is namespace and rebuilt() == 21

    def test_functions_of_one_module_share_its_attributes(self):
        pickler = cloudpickle.Pickler(BytesIO())
        first = cloudpickle_internals.split_function(pickler.reducer_override(lambda: 1))
        second = cloudpickle_internals.split_function(pickler.reducer_override(lambda: 2))
        assert first.module_attributes is second.module_attributes

    def test_a_class_is_tracked_and_can_be_refilled(self):
        class Local:
            size = 1

        assert cloudpickle_internals.tracking_id(Local) is None
        parts = cloudpickle_internals.split_class(cloudpickles_reduction(Local))
        class_id = cloudpickle_internals.tracking_id(Local)
        assert cloudpickle_internals.tracked_class(class_id) is Local
        assert parts.make(*parts.arguments) is Local
        Local.size = 2
        parts.set_state(Local, parts.state)
        assert Local.size == 1

    def test_a_built_in_class_has_no_parts(self):
        assert cloudpickle_internals.split_class(cloudpickles_reduction(type(None))) is None

    def test_code_is_rebuilt(self):
        make, arguments = cloudpickle_internals.reduce_code((lambda: 7).__code__)
        assert FunctionType(make(*arguments), {})() == 7

    def test_what_is_sent_by_value(self):
        assert cloudpickle_internals.is_sent_by_value(lambda: 1)
        assert not cloudpickle_internals.is_sent_by_value(copy.copy)

    def test_the_globals_of_nested_code_are_found(self):
        code = (lambda: lambda: SCALE.real).__code__
        assert list(cloudpickle_internals.global_names(code)) == ["SCALE"]

    def test_our_pickles_are_told_from_the_users(self):
        answers = []

        class Asker:
            def __reduce_ex__(self, protocol):
                answers.append(cloudpickle_internals.is_pickling_for_worker(sys._getframe(1)))
                return int, ()

        dumps_carefully(Asker())
        cloudpickle.dumps(Asker())
        assert answers == [True, False]


class TestMultiprocessingInternals:
    def test_the_ends_of_a_pipe_are_recognised(self):
        first, second = multiprocessing.Pipe()
        with first, second:
            assert multiprocessing_internals.is_connection(first)
            assert multiprocessing_internals.CONNECTION_CLASS in map(name_of, type(first).__mro__)

    def test_raw_arrays_are_told_from_other_ctypes(self):
        assert multiprocessing_internals.is_raw_shared_value(multiprocessing.RawArray("i", 2))
        assert not multiprocessing_internals.is_raw_shared_value((ctypes.c_int * 2)())

    @pytest.mark.posix
    def test_its_reducers_hand_their_descriptors_to_us(self):
        reader, writer = multiprocessing.Pipe(duplex=False)
        with reader, writer, closing(multiprocessing_internals.SharedFds()) as fds:
            reducer = multiprocessing_internals.registered_reducer(type(writer))
            with multiprocessing_internals.spawning(fds):
                make, arguments = reducer(writer)
            assert list(fds.by_original) == [writer.fileno()]
            with make(*arguments) as rebuilt:
                rebuilt.send("hello")
            assert reader.recv() == "hello"


class TestArrays:
    def test_a_pickle_shows_that_an_array_was_copied_into_it(self):
        array = np.arange(6)
        assert arrays.COPIED_ARRAY_MARKER in pickle.dumps(array[::2], 5)
        assert arrays.COPIED_ARRAY_MARKER not in pickle.dumps(array, 5)

    def test_the_owner_is_found_through_strides_and_ctypes(self):
        memory = bytearray(16)
        row = ((ctypes.c_char * 8) * 2).from_buffer(memory)[1]
        strided = np.lib.stride_tricks.as_strided(np.frombuffer(row, "u1"), (4,), (2,))
        assert arrays.owner_of(strided) is memory

    def test_a_memmap_flushes_the_map_that_it_is_given(self):
        flushes = []

        class Watched(mmap.mmap):
            def flush(self):
                flushes.append(self)

        memory = Watched(-1, 8)
        array = np.ndarray.__new__(np.memmap, (8,), "u1", memory)
        arrays.attach_map(array, memory)
        assert array[2:]._mmap is memory
        array.flush()
        assert flushes == [memory]


class TestPortable:
    @staticmethod
    def rebuilt(value, reducers):
        output = BytesIO()
        pickler = pickle.Pickler(output)
        pickler.dispatch_table = reducers | portable.generator_reducers(np.random)
        pickler.dump(value)
        return pickle.loads(output.getvalue())

    @pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
    def test_a_generator_keeps_its_state(self, make):
        generator = make(5)
        assert self.rebuilt(generator, {}).random() == generator.random()

    def test_a_space_keeps_its_generator(self):
        space = gymnasium.spaces.Discrete(10**9, seed=5)
        rebuilt = self.rebuilt(space, portable.space_reducers(gymnasium.spaces))
        assert rebuilt.sample() == space.sample()


class TestSerialize:
    def test_a_named_temporary_file_is_recognised(self):
        with tempfile.NamedTemporaryFile() as file:
            with pytest.raises(TypeError, match="NamedTemporaryFile"):
                dumps_carefully(file)
            assert os.path.exists(file.name)


class TestRegistries:
    def test_an_import_is_recognised(self, tmp_path, monkeypatch):
        source = "from remoteobj._inherit.registries import is_importing\nANSWER = is_importing()"
        (tmp_path / "asks_if_importing.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        module = importlib.import_module("asks_if_importing")
        del sys.modules["asks_if_importing"]
        assert module.ANSWER and not is_importing()
