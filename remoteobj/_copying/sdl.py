"""What `pygame.init()` starts: threads for timers and for sound, and a watch for new joysticks.

SDL does nothing about forks. But each of these parts can be shut down and started again beneath
pygame, which keeps its surfaces, sounds and events. One that is in use is left, and so refused.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep, time

from remoteobj._copying import native_threads
from remoteobj._copying.resources import Resource
from remoteobj._system import proc
from remoteobj._system.modules import imported

_TIMER, _JOYSTICK, _CONTROLLER, _EVENTS = 0x1, 0x200, 0x2000, 0x4000
_ALL = -1  # As a channel; as a setting, it only asks for the present one.
_BUFFER_SAMPLES = 512  # pygame's default. SDL does not tell, and nobody hears the difference.
_CANCELLED_SECONDS = 1.0  # A cancelled timer looks like any other until it is due.
_NEVER_SECONDS = 40 * 86400  # With no timers, the thread may wait for nearly 2**32 ms.
_TIME = struct.Struct("l")


class Sdl(Resource):
    def __init__(self) -> None:
        self._restarts: list[Callable[[], object]] = []

    def pause(self) -> None:
        base, mixer = imported("pygame.base"), imported("pygame.mixer")
        if not base or base.get_sdl_version()[0] != 2:
            return
        sdl = ctypes.CDLL(base.__file__)
        if sdl.SDL_WasInit(_TIMER) and not _has_timers():
            self._quit(sdl, _TIMER)
        if sdl.SDL_WasInit(_JOYSTICK | _CONTROLLER) == _JOYSTICK and not sdl.SDL_NumJoysticks():
            sdl.SDL_InitSubSystem(_EVENTS)  # Or the queue might go with its last user.
            self._restarts.append(partial(sdl.SDL_QuitSubSystem, _EVENTS))
            self._quit(sdl, _JOYSTICK)
        sdl.SDL_GetCurrentAudioDriver.restype = ctypes.c_char_p
        if mixer and sdl.SDL_GetCurrentAudioDriver() == b"dummy":
            self._close_mixer(ctypes.CDLL(mixer.__file__))

    def resume_source(self) -> None:
        while self._restarts:
            self._restarts.pop()()

    resume_copy = resume_source

    def _quit(self, sdl: ctypes.CDLL, part: int) -> None:
        while sdl.SDL_WasInit(part):  # It counts its users.
            sdl.SDL_QuitSubSystem(part)
            self._restarts.append(partial(sdl.SDL_InitSubSystem, part))

    def _close_mixer(self, mix: ctypes.CDLL) -> None:
        rate, form, speakers = ctypes.c_int(), ctypes.c_uint16(), ctypes.c_int()
        users = mix.Mix_QuerySpec(*map(ctypes.byref, (rate, form, speakers)))
        if users != 1 or mix.Mix_Playing(_ALL) or mix.Mix_PlayingMusic():
            return
        volumes = [mix.Mix_Volume(each, _ALL) for each in range(mix.Mix_AllocateChannels(_ALL))]
        music_volume = mix.Mix_VolumeMusic(_ALL)

        def reopen() -> None:
            if mix.Mix_OpenAudioDevice(rate, form, speakers, _BUFFER_SAMPLES, None, 0):
                raise RuntimeError("pygame's mixer could not be opened again after a copy")
            mix.Mix_AllocateChannels(len(volumes))
            for channel, volume in enumerate(volumes):
                mix.Mix_Volume(channel, volume)
            mix.Mix_VolumeMusic(music_volume)

        mix.Mix_AllocateChannels(0)  # Or `close`, in a snapshot, could reach freed channels.
        mix.Mix_CloseAudio()
        self._restarts.append(reopen)


def _has_timers() -> bool:
    give_up = monotonic() + _CANCELLED_SECONDS
    while not all(map(_waits_for_ever, native_threads.survey())):
        if monotonic() > give_up:
            return True
        sleep(0.01)
    return False


def _waits_for_ever(thread: native_threads.NativeThread) -> bool:
    """SDL does not list its timers, but their thread waits on a futex until the first is due."""
    if thread.name != "SDLTimer":
        return True
    if len(thread.arguments) < 4:
        return False
    if not (deadline := thread.arguments[3]):
        return True
    due = proc.read_memory(deadline, _TIME.size).ljust(_TIME.size, b"\0")
    return bool(_TIME.unpack(due)[0] > time() + _NEVER_SECONDS)
