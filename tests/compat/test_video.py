"""Closing lets a real video encoder finish."""

from functools import partial

import gymnasium
import pytest
from moviepy import VideoFileClip

from remoteobj.compat.gymnasium import AsyncVectorEnv

pytestmark = pytest.mark.extended


def recording(folder):
    env = gymnasium.make("Pendulum-v1", render_mode="rgb_array")
    return gymnasium.wrappers.RecordVideo(env, str(folder), episode_trigger=lambda _: True)


def test_record_video_leaves_readable_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    envs = AsyncVectorEnv([partial(recording, tmp_path / str(env)) for env in range(2)])
    envs.reset(seed=0)
    for _ in range(149):
        envs.step(envs.action_space.sample())
    envs.close()
    for env in range(2):
        (path,) = (tmp_path / str(env)).glob("*.mp4")
        with VideoFileClip(path) as clip:
            assert len(list(clip.iter_frames())) >= 149  # The reader rounds the duration down.
