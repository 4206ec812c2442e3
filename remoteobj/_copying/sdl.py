"""Stops what `pygame.init()` starts: threads for timers and sound, and a watch for new joysticks.

pygame is built on the C library SDL, which does nothing about forks. But each of these subsystems
can be shut down and started again beneath pygame, which keeps its surfaces, sounds and events. A
subsystem that is in use is left running, and the checks for threads and sockets then refuse it.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep, time

from remoteobj._copying import native_threads
from remoteobj._copying.native_threads import NativeThread
from remoteobj._copying.resources import Resource
from remoteobj._system import proc
from remoteobj._system.modules import imported

# SDL's flags for its subsystems.
_TIMER = 0x1
_JOYSTICK = 0x200
_CONTROLLER = 0x2000
_EVENTS = 0x4000

# Special arguments of the mixer's functions.
_ALL_CHANNELS = -1
_QUERY = -1  # In place of a new setting, it only asks for the present one.
_BUFFER_SAMPLES = 512  # pygame's default. SDL does not tell, and nobody hears the difference.

_CANCELLED_SECONDS = 1.0  # A cancelled timer looks like any other until it is due.
_POLL_SECONDS = 0.01
_NEVER_SECONDS = 40 * 86400  # With no timers, the timers' thread may wait for nearly 2**32 ms.
_FUTEX_DEADLINE_ARGUMENT = 3  # The argument of `futex` that points to its deadline, or is null.
_DEADLINE_SECONDS = struct.Struct("l")  # The first field of that deadline.


class Sdl(Resource):
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []  # Run backwards, these undo `pause`.

    def pause(self) -> None:
        base = imported("pygame.base")
        if not base or base.get_sdl_version()[0] != 2:
            return
        sdl = ctypes.CDLL(base.__file__)  # This finds the very SDL to which pygame is linked.
        self._stop_timers(sdl)
        self._stop_joysticks(sdl)
        mixer = imported("pygame.mixer")
        sdl.SDL_GetCurrentAudioDriver.restype = ctypes.c_char_p
        if mixer and sdl.SDL_GetCurrentAudioDriver() == b"dummy":
            self._close_mixer(ctypes.CDLL(mixer.__file__))

    def resume_source(self) -> None:
        while self._undo:
            undo = self._undo.pop()
            undo()

    def resume_copy(self) -> None:
        self.resume_source()

    def _stop_timers(self, sdl: ctypes.CDLL) -> None:
        if sdl.SDL_WasInit(_TIMER) and not _has_timers():
            self._quit(sdl, _TIMER)

    def _stop_joysticks(self, sdl: ctypes.CDLL) -> None:
        is_on_without_controllers = sdl.SDL_WasInit(_JOYSTICK | _CONTROLLER) == _JOYSTICK
        if is_on_without_controllers and sdl.SDL_NumJoysticks() == 0:
            # Count as a user of the event queue, or it might be shut down with its last user.
            sdl.SDL_InitSubSystem(_EVENTS)
            self._undo.append(partial(sdl.SDL_QuitSubSystem, _EVENTS))
            self._quit(sdl, _JOYSTICK)

    def _quit(self, sdl: ctypes.CDLL, subsystem: int) -> None:
        while sdl.SDL_WasInit(subsystem):  # SDL counts the users, so quit once for each.
            sdl.SDL_QuitSubSystem(subsystem)
            self._undo.append(partial(sdl.SDL_InitSubSystem, subsystem))

    def _close_mixer(self, mixer: ctypes.CDLL) -> None:
        """Close the audio device, unless something is playing or has opened it a second time."""
        rate = ctypes.c_int()
        sample_format = ctypes.c_uint16()
        speakers = ctypes.c_int()
        times_opened = mixer.Mix_QuerySpec(
            ctypes.byref(rate), ctypes.byref(sample_format), ctypes.byref(speakers)
        )
        if times_opened != 1 or mixer.Mix_Playing(_ALL_CHANNELS) or mixer.Mix_PlayingMusic():
            return
        channel_count = mixer.Mix_AllocateChannels(_QUERY)
        volumes = [mixer.Mix_Volume(channel, _QUERY) for channel in range(channel_count)]
        music_volume = mixer.Mix_VolumeMusic(_QUERY)

        def reopen() -> None:
            failed = mixer.Mix_OpenAudioDevice(
                rate, sample_format, speakers, _BUFFER_SAMPLES, None, 0
            )
            if failed:
                raise RuntimeError("pygame's mixer could not be opened again after a copy")
            mixer.Mix_AllocateChannels(channel_count)
            for channel, volume in enumerate(volumes):
                mixer.Mix_Volume(channel, volume)
            mixer.Mix_VolumeMusic(music_volume)

        # Without this, the object's `close` could reach freed channels in a snapshot.
        mixer.Mix_AllocateChannels(0)
        mixer.Mix_CloseAudio()
        self._undo.append(reopen)


def _has_timers() -> bool:
    """Whether an SDL timer is set, after a wait for cancelled timers to expire."""
    deadline = monotonic() + _CANCELLED_SECONDS
    while any(_awaits_a_timer(thread) for thread in native_threads.survey()):
        if monotonic() > deadline:
            return True
        sleep(_POLL_SECONDS)
    return False


def _awaits_a_timer(thread: NativeThread) -> bool:
    """Whether this is the thread of SDL's timers, and it has a timer to run.

    SDL does not list its timers. But their thread waits on a futex until the first timer is due.
    """
    if thread.name != "SDLTimer":
        return False
    if len(thread.arguments) <= _FUTEX_DEADLINE_ARGUMENT:  # It is busy.
        return True
    deadline_address = thread.arguments[_FUTEX_DEADLINE_ARGUMENT]
    if deadline_address == 0:
        return False
    data = proc.read_memory(deadline_address, _DEADLINE_SECONDS.size)
    (due,) = _DEADLINE_SECONDS.unpack(data.ljust(_DEADLINE_SECONDS.size, b"\0"))
    return bool(due <= time() + _NEVER_SECONDS)
