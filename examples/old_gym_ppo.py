"""Today's Stable-Baselines3 learns an env of old Gym's, which lives in another Python."""

import argparse

from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor
from tqdm import tqdm

from remoteobj import ProcessBackend, by_name
from remoteobj.compat.sb3 import SubprocVecEnv

ENVS, ROLLOUT = 8, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an environment that has gym: see docs/other-pythons.md")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--rollouts", type=int, default=10)
    options = parser.parse_args()
    backend = ProcessBackend(python=options.python)
    factories = [by_name("gym:make", options.env)] * ENVS
    envs = VecMonitor(SubprocVecEnv(factories, backend=backend, workers="auto"))
    model = PPO("MlpPolicy", envs, n_steps=ROLLOUT, batch_size=256, learning_rate=1e-3, seed=0)
    before, _ = evaluate_policy(model, envs, n_eval_episodes=ENVS, deterministic=False)
    for _ in tqdm(range(options.rollouts), "training", unit="rollout"):
        model.learn(ENVS * ROLLOUT, reset_num_timesteps=False)
    after, _ = evaluate_policy(model, envs, n_eval_episodes=ENVS, deterministic=False)
    envs.close()
    print(f"mean return: {before:.0f} before, {after:.0f} after")


if __name__ == "__main__":
    main()
