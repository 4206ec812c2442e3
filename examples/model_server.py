"""A language model in child processes: stream its words, cancel a long request, score in a pool.

The model is a small one, of word pairs, and learns from Python's own help pages.
"""

import itertools
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pydoc_data.topics import topics

from tqdm import tqdm

from remoteobj import ProxyPool


class WordModel:
    def __init__(self) -> None:
        self.followers: dict[str, Counter[str]] = defaultdict(Counter)
        for word, following in itertools.pairwise(" ".join(topics.values()).split()):
            self.followers[word][following] += 1
        self.random = random.Random()

    def seed(self, seed: int) -> None:
        self.random.seed(seed)

    def generate(self, word: str) -> Iterator[str]:
        while counts := self.followers[word]:
            (word,) = self.random.choices(list(counts), list(counts.values()))
            yield word

    def best_of(self, word: str, tries: int) -> str:
        texts = (" ".join(itertools.islice(self.generate(word), 8)) for _ in range(tries))
        return max(texts, key=self.score)

    def score(self, text: str) -> float:
        """The logarithm of the text's probability."""
        pairs = [(self.followers[word], after) for word, after in itertools.pairwise(text.split())]
        return sum(math.log((seen[after] + 1e-3) / (seen.total() + 10)) for seen, after in pairs)


if __name__ == "__main__":
    with ProxyPool(WordModel, 2, timeout=60, on_crash="restart") as pool:
        pool.broadcast("seed", 0)

        print("streamed: The", end="")
        for word in itertools.islice(pool[0].stream("generate", "The"), 15):
            print("", word, end="", flush=True)

        pid, request = pool[0].pid, pool[0].call("best_of", "The", tries=10**9)
        time.sleep(0.3)
        print(f"\ncancelled a request that took too long: {request.cancel()}")
        shorter = pool[0].live.best_of("The", tries=20)
        print(f"the model is still loaded: {pool[0].pid == pid}, and says: The {shorter}")

        lines = [line for line in topics["import"].splitlines() if len(line.split()) > 5]
        reversed_lines = [" ".join(line.split()[::-1]) for line in lines]
        scores = list(tqdm(pool.map("score", lines + reversed_lines), "scoring", 2 * len(lines)))
        pairs = zip(scores[: len(lines)], scores[len(lines) :], strict=True)
        right = sum(forwards > backwards for forwards, backwards in pairs) / len(lines)
        print(f"{len(pool)} replicas tell lines from their reversals with {right:.0%} accuracy")
