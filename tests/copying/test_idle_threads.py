"""Libraries that leave threads behind: a copy, its source and its own copy all go on using them."""

import io
import os
import time

import psutil
import pytest

from remoteobj import AsyncBatch, ChildProxy, ProcessBackend, register_at_copy
from tests.support.envs import Echo

pytestmark = pytest.mark.extended

DUMMIES = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}


def use_pandas(state, threads):
    import pandas

    table = pandas.DataFrame({"name": ["a", "b"] * 50_000, "score": 1})
    table.to_parquet(file := io.BytesIO())
    assert pandas.read_parquet(file).groupby("name").score.sum().tolist() == [50_000] * 2


def use_pyarrow(state, threads):
    import pyarrow.csv

    pyarrow.set_cpu_count(threads)
    pyarrow.set_io_thread_count(threads)
    options = pyarrow.csv.ReadOptions(block_size=2**14)
    table = pyarrow.csv.read_csv(pyarrow.py_buffer(b"a,b\n" + b"1,2\n" * 300_000), options)
    assert table.group_by("a").aggregate([("b", "sum")])["b_sum"].to_pylist() == [600_000]


def use_tokenizers(state, threads):
    import tokenizers

    is_old = tokenizers.__version__.startswith("0.")
    if "encode" not in state:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "go": 1}, "?"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        state["encode"] = (tokenizer if is_old else tokenizer.compile()).encode_batch
    if not is_old:
        tokenizers.set_max_threads(threads)
    encodings = state["encode"](["go north " * 50] * 2000)
    assert len(encodings) == 2000 and list(encodings[1999].ids) == [1, 0] * 50


def use_torch(state, threads):
    import torch

    torch.set_num_threads(threads)
    weights = torch.ones(300, 300, requires_grad=True)
    (weights @ weights).sum().backward()
    assert weights.grad.mean() == 600 and torch.get_num_threads() == threads


def use_pygame(state, threads):
    import pygame

    if not state:
        pygame.init()
        pygame.mixer.set_num_channels(3)
        pygame.mixer.music.set_volume(0.5)
        pygame.display.set_mode((9, 9)).fill("red")
        state["sound"] = pygame.mixer.Sound(buffer=bytes(4000))
    else:
        assert pygame.event.get(pygame.USEREVENT + 1)
    assert pygame.display.get_surface().get_at((0, 0)) == pygame.Color("red")
    assert (pygame.mixer.get_num_channels(), pygame.mixer.music.get_volume()) == (3, 0.5)
    assert pygame.joystick.get_init()
    state["sound"].play()
    pygame.time.set_timer(pygame.USEREVENT, 5)
    while pygame.mixer.get_busy() or not pygame.event.get(pygame.USEREVENT):
        time.sleep(0.005)
    pygame.time.set_timer(pygame.USEREVENT, 0)
    pygame.event.post(pygame.event.Event(pygame.USEREVENT + 1))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("use", "threads"),
    [
        *(
            (use, threads)
            for use in (use_pyarrow, use_tokenizers, use_torch)
            for threads in (2, 32)
        ),
        (use_pandas, 8),
        (use_pygame, 2),
    ],
)
def test_every_copy_goes_on_using_the_library(use, threads, caplog, capfd):
    counts = dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS"], str(threads))
    backend = ProcessBackend(environ={**DUMMIES, **counts, "TOKENIZERS_PARALLELISM": "true"})
    with ChildProxy(dict, backend=backend, timeout=40) as source:
        source.apply_sync(use, threads)
        assert psutil.Process(source.pid).num_threads() > 1
        with source.clone() as clone:
            source.apply_sync(use, threads)
            clone.apply_sync(use, threads)
            with clone.clone() as second:
                second.apply_sync(use, threads)
        last = source.clone()
    with last:  # It runs the exit hooks, without having used the library.
        pid = last.pid
    assert not psutil.pid_exists(pid) and not caplog.messages
    assert "Fatal" not in capfd.readouterr().err


def test_a_snapshot_of_all_of_them_at_once():
    def use_all(env):
        for use in use_pandas, use_pyarrow, use_tokenizers, use_torch, use_pygame:
            use(vars(env).setdefault(use.__name__, {}), 4)
        return os.getpid()

    with AsyncBatch([Echo], backend=ProcessBackend(environ=DUMMIES), timeout=50) as batch:
        pids = batch.apply(use_all)
        snapshot = batch.snapshot()
        for _ in range(2):
            batch.restore(snapshot)
            pids += batch.apply(use_all)
    assert len(set(pids)) == 3


def start_timer():
    import pygame

    pygame.init()
    pygame.time.set_timer(pygame.USEREVENT, 5)
    return pygame


def start_sound():
    import pygame

    pygame.init()
    pygame.mixer.Sound(buffer=bytes(4000)).play(loops=-1)
    return pygame


@pytest.mark.parametrize(
    ("start", "name", "stop"),
    [
        (start_timer, "SDLTimer", lambda pygame: pygame.quit),
        (start_sound, "SDLAudio", lambda pygame: pygame.mixer.stop),
    ],
)
def test_what_pygame_is_busy_with_is_refused_and_the_remedy_works(start, name, stop):
    def register(state):
        register_at_copy(before=stop(state[0]), after_in_source=start, after_in_copy=start)

    def is_busy(state):
        return state[0].mixer.get_busy() or state[0].event.wait().type > 0

    with ChildProxy(lambda: [start()], backend=ProcessBackend(environ=DUMMIES)) as source:
        with pytest.raises(RuntimeError, match=f"{name}.*register_at_copy"):
            source.clone()
        source.apply_sync(register)
        with source.clone() as clone:
            assert clone.apply_sync(is_busy) and source.apply_sync(is_busy)
