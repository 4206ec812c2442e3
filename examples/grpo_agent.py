"""A small language model takes a few GRPO steps on the CPU, with tools that run in workers.

It is asked for products, and has a calculator. That evaluates whatever the model writes, and
`9**9**9` would stall the trainer for minutes. In a worker it costs one rollout.
"""

import argparse
import random
import re
import tempfile
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen2_5_chat_template, supports_tool_calling

from remoteobj.compat.trl import isolated

Message = dict[str, Any]


class Calculator:
    """TRL calls `reset` with a row of the dataset, and offers the other methods as tools."""

    def reset(self, answer: int, **row: Any) -> None:
        self.answer = answer
        self.results: list[float] = []

    # TRL runs the `async def` tools of all rollouts together, each in its env's own worker.
    async def calculate(self, expression: str) -> str:
        """Work out an arithmetic expression.

        Args:
            expression: Numbers and operators.
        """
        if not re.fullmatch(r"[\d\s+\-*/().]+", expression):  # A worker is no sandbox.
            raise ValueError("use only numbers, brackets and + - * /")
        self.results.append(eval(expression))
        return str(self.results[-1])

    def get_reward(self) -> float:
        if self.answer in self.results:
            return 1.0
        return 0.2 if self.results else 0.0


def question(boxes: int, pens: int) -> Message:
    return {"role": "user", "content": f"How many pens are in {boxes} boxes of {pens}?"}


def solved(boxes: int, pens: int) -> list[Message]:
    call = {"name": "calculate", "arguments": {"expression": f"{boxes} * {pens}"}}
    return [
        question(boxes, pens),
        {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": str(boxes * pens)},
        {"role": "assistant", "content": str(boxes * pens)},
    ]


def make_task(rng: random.Random) -> dict[str, Any]:
    """Solved ones come first. After only one, the default model did not call the tool."""
    boxes, pens = rng.randint(11, 99), rng.randint(11, 99)
    system = {"role": "system", "content": "Answer with the calculator."}
    prompt = [system, *solved(12, 34), *solved(57, 8), *solved(90, 21), question(boxes, pens)]
    return {"prompt": prompt, "answer": boxes * pens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rollouts", type=int, default=4, help="in each step; at least 2")
    parser.add_argument("--tokens", type=int, default=64, help="the most in one rollout")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if not supports_tool_calling(tokenizer):  # As for SmolLM2, which marks turns as Qwen does.
        tokenizer.chat_template = qwen2_5_chat_template
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            model=options.model,
            processing_class=tokenizer,
            train_dataset=Dataset.from_list([make_task(rng) for _ in range(options.steps)]),
            environment_factory=isolated(Calculator, timeout=5),
            args=GRPOConfig(
                output_dir=folder,
                max_steps=options.steps,
                num_generations=options.rollouts,
                per_device_train_batch_size=options.rollouts,
                max_completion_length=options.tokens,
                learning_rate=1e-5,
                use_cpu=True,
                bf16=False,
                logging_steps=1,
                save_strategy="no",
                report_to="none",
            ),
        )
        trainer.train()

    for row in trainer.state.log_history:
        if "reward" in row:
            reward, calls = row["reward"], row["tools/call_frequency"]
            print(f"step {row['step']}: mean reward {reward:.2f}, {calls:.2f} tool calls a rollout")


if __name__ == "__main__":
    main()
