"""Small multi-agent envs."""

import numpy as np
from gymnasium.spaces import Box, Discrete


class Dwindling:
    """PettingZoo's parallel API on a plain class. Each agent lives for its own number of steps."""

    def __init__(self, **lives):
        self.lives, self.possible_agents = lives, ["scout", "tank"]

    def observation_space(self, agent):
        return Box(0, 9, (1 if agent == "scout" else 2,))

    def action_space(self, agent):
        return Discrete(9)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.lives)
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        obs, dead = self._observe(), {a: self.time == self.lives[a] for a in self.agents}
        self.agents = [agent for agent in self.agents if not dead[agent]]
        return obs, dict(actions), dead, dict.fromkeys(dead, False), {a: {} for a in dead}

    def _observe(self):
        shapes = {agent: self.observation_space(agent).shape for agent in self.agents}
        return {agent: np.full(shape, self.time + 1, np.float32) for agent, shape in shapes.items()}


class Battle:
    """Two marines against one enemy, with the interface of SMAC's `StarCraft2Env`.

    As there, action 0 is only for the dead, and an action that is not available is an error.
    """

    n_agents, episode_limit = 2, 4
    NO_OP, STOP, ATTACK = range(3)

    def __init__(self, seed=None):
        self._seed = seed

    def seed(self):
        return self._seed

    def reset(self):
        self.health, self.enemy, self.time = [1, 9], 3, 0
        return self.get_obs(), self.get_state()

    def step(self, actions):
        actions = [int(action) for action in actions]
        assert all(self.get_avail_agent_actions(i)[action] for i, action in enumerate(actions))
        damage = actions.count(self.ATTACK)
        self.enemy -= damage
        self.health[0], self.time = 0, self.time + 1
        won, late = self.enemy <= 0, self.time >= self.episode_limit
        info = {"battle_won": won} | ({"episode_limit": True} if late and not won else {})
        return damage, won or late, info

    def get_obs(self):
        return [np.array([health, self.enemy], np.float32) for health in self.health]

    def get_state(self):
        return np.array([*self.health, self.enemy], np.float32)

    def get_avail_agent_actions(self, agent):
        return [0, 1, 1] if self.health[agent] else [1, 0, 0]

    def get_avail_actions(self):
        return [self.get_avail_agent_actions(agent) for agent in range(self.n_agents)]

    def get_env_info(self):
        shapes = {"state_shape": 3, "obs_shape": 2, "n_actions": 3}
        return shapes | {"n_agents": self.n_agents, "episode_limit": self.episode_limit}


class Lists:
    """The old multi-agent style: a list with an item for each agent, everywhere."""

    def reset(self):
        self.time = 0
        return [np.zeros(1), np.zeros(2)]

    def step(self, actions):
        self.time += 1
        dones = [self.time >= 1, self.time >= 2]
        return [np.ones(1), np.ones(2)], list(actions), dones, [{"a": 0}, {"a": 1}]
