"""A proxy for something that is no env: a model lives in a child process and serves predictions."""

from typing import Any

import numpy as np
from tqdm import tqdm

from remoteobj import ChildProxy


class RandomFeatureClassifier:
    def __init__(self, features: int = 300) -> None:
        self.projection = np.random.default_rng(0).normal(size=(2, features)) * 2
        self.weights = np.zeros(features)

    def fit(self, points: Any, labels: Any) -> None:
        self.weights = np.linalg.lstsq(self._features(points), 2.0 * labels - 1, rcond=1e-4)[0]

    def predict(self, points: Any) -> Any:
        return self._features(points) @ self.weights > 0

    def _features(self, points: Any) -> Any:
        return np.cos(points @ self.projection + np.arange(len(self.weights)))


def chessboard(random: np.random.Generator, count: int) -> tuple[Any, Any]:
    points = random.uniform(-2, 2, (count, 2))
    return points, np.floor(points).sum(axis=1) % 2 == 0


if __name__ == "__main__":
    random = np.random.default_rng(1)
    with ChildProxy(RandomFeatureClassifier, timeout=60) as model:
        model.call("fit", *chessboard(random, 5000))  # Runs while we make the queries.
        queries = [chessboard(random, 500) for _ in range(100)]
        model.result()
        answers = [model.call("predict", points) for points, _ in queries]
        pairs = zip(tqdm(answers, "predicting"), queries, strict=True)
        accuracy = np.mean([answer.result() == labels for answer, (_, labels) in pairs])
        print(f"process {model.pid} answered with {accuracy:.0%} accuracy")
