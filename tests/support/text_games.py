"""Playing real TextWorld games."""

import random

from examples.games import make_env


def make_text_env():
    return make_env(max_steps=6)


def play_both(ours, theirs, games, steps=16):
    """Yield our result and theirs for the same seeds, games and random commands."""
    dice = random.Random(0)
    for order in games, games[::-1]:
        for batch in ours, theirs:
            batch.load([str(game) for game in order])
            batch.seed([11, 12, 13])
        expected = theirs.reset()
        yield ours.reset(), expected
        for _ in range(steps):
            commands = [dice.choice(each) for each in expected[-1]["admissible_commands"]]
            expected = theirs.step(commands)
            yield ours.step(commands), expected
