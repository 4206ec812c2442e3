"""`isolated` in TRL's own `train()`, with a tiny model whose words are scripted."""

import gc
import inspect
import json
import re
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import pytest
import torch
from datasets import Dataset
from huggingface_hub import constants
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen2_5_chat_template

from benchmarks.rollouts import seconds_for_rollouts
from remoteobj.compat.trl import isolated
from tests.support.processes import ROOT
from tests.support.tool_envs import Game, JudgedGame

pytestmark = [
    pytest.mark.extended,
    pytest.mark.filterwarnings("ignore:You are using 'environment_factory'"),
]


class Step(NamedTuple):
    prompts: list[str]  # With the tools' schemas.
    replies: list[list[str]]  # What the tools told each rollout.
    attributes: list[tuple]


class Training(NamedTuple):
    steps: list[Step]
    rewards: dict[str, list[float]]  # The mean of each source, by step.


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """TRL reports each trainer that is built. The variable is read only on import."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def tokenizer():
    """A real one's vocabulary would take most of the time."""
    words = ByteLevelBPETokenizer()
    texts = [qwen2_5_chat_template, inspect.getsource(Game)]
    marks = ["<|im_start|>", "<|im_end|>"]
    words.train_from_iterator(texts, 1000, 1, show_progress=False, special_tokens=marks)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(words.to_str()),
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=qwen2_5_chat_template,
    )


def tiny_model(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))


def calls(*tools):
    texts = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in tools]
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)


def add(amount):
    return "add", {"amount": amount}


def act(how):
    return "act", {"how": how}


def is_won(env):
    if getattr(env, "failed", False):  # A local env has no such attribute.
        return "failed"
    return env.act("") == "done" and env.distance == 0


def train(tokenizer, folder, factory, script, rows=({"target": 3},)):
    """`script` has, for each step, what each of four rollouts says. Then they all stop."""
    model, steps, prompts = tiny_model(tokenizer), [], []

    def generate(input_ids, **_):
        if prompts:
            texts = ["Done."] * len(input_ids)
        else:
            texts = script[len(steps)]
            prompts.extend(tokenizer.batch_decode(input_ids))
        texts = [text + tokenizer.eos_token for text in texts]
        words = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        return torch.cat([input_ids, words.input_ids], dim=1)

    def from_attribute(completions, environments, **_):
        replies = [[m["content"] for m in each if m["role"] == "tool"] for each in completions]
        attributes = [(env.reward, env.moves, is_won(env)) for env in environments]
        steps.append(Step(prompts.copy(), replies, attributes))
        prompts.clear()
        return [env.reward for env in environments]

    model.generate = generate
    prompt = [{"role": "user", "content": "Play."}]
    trainer = GRPOTrainer(
        model,
        from_attribute,
        GRPOConfig(
            output_dir=folder,
            max_steps=len(script),
            num_generations=4 // len(rows),
            per_device_train_batch_size=4,
            max_completion_length=600,
            shuffle_dataset=False,
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        Dataset.from_list([{"prompt": prompt} | row for row in rows] * len(script)),
        processing_class=tokenizer,
        environment_factory=factory,
    )
    trainer.train()
    logs = trainer.state.log_history[:-1]
    rewards = {n: [row[f"rewards/{n}/mean"] for row in logs] for n in trainer.reward_func_names}
    del trainer
    gc.collect()
    return Training(steps, rewards)


def test_the_model_and_the_rewards_see_what_they_do_with_the_local_class(tokenizer, tmp_path):
    first = [
        calls(add(1), add(2)),
        calls(act("raise"), act("refuse"), ("add", {"number": 1}), add(5)),
        calls(("rules", {"name": "go"}), ("paint", {"colour": "red"})),
        calls(("act_later", {"how": "raise"}), ("act_later", {})),
    ]
    script = [first, [calls(add(4)), calls(("describe", {})), "No.", calls(("reset", {}))]]
    local = train(tokenizer, tmp_path, Game, script)
    assert train(tokenizer, tmp_path, isolated(Game), script) == local
    assert local.rewards == {"from_attribute": [2, 1], "Game": [2, 1]}
    assert '"enum": ["red", "blue"]' in local.steps[0].prompts[0]
    assert local.steps[0].replies[1][1] == "{'error': 'refused: no'}"


def test_a_turn_of_good_and_bad_calls_has_its_results_in_the_same_order(tokenizer, tmp_path):
    unknown = "failed", {}
    later = "add_later", {"amount": 2}
    misspelt = "add_later", {"ammount": 2}
    turns = [(add(1), unknown, add(2)), (later, add(1), unknown), (later, misspelt), (unknown,)]
    script = [[calls(*turn) for turn in turns]]
    local = train(tokenizer, tmp_path, Game, script)
    assert train(tokenizer, tmp_path, isolated(Game), script) == local
    assert local.steps[0].replies[0] == ["1", "{'error': 'Tool failed not found.'}", "3"]


def test_a_class_under_two_names_is_one_source_of_rewards(tokenizer, tmp_path):
    factories = {"plain": isolated(JudgedGame), "rich": isolated(partial(JudgedGame, bonus=10))}
    rows = [{"environment": name} for name in factories]
    training = train(tokenizer, tmp_path, factories, [[calls(add(1))] * 4], rows)
    assert training.rewards == {"from_attribute": [1], "JudgedGame": [6]}


def test_a_crash_and_a_hang_each_cost_one_rollout(tokenizer, tmp_path):
    troubles = "", "crash", "ignore interrupts", "hang"
    script = [[calls(add(2), act(how), add(1)) for how in troubles], [calls(add(1))] * 4]
    factory = isolated(Game, timeout=3, soft_timeout=1, failed_reward=-1)
    (troubled, after), rewards = train(tokenizer, tmp_path, factory, script)
    crashed = str({"error": "The environment crashed, and this episode is over."})
    timed_out = str({"error": "The environment took too long, and this episode is over."})
    interrupted = str({"error": "The tool took too long and was interrupted. You can go on."})
    assert troubled.replies == [
        ["2", "done", "3"],
        ["2", crashed, crashed],
        ["2", timed_out, timed_out],
        ["2", interrupted, "3"],
    ]
    assert troubled.attributes == [
        (3, [2, 1], True),
        (-1, [2], "failed"),
        (-1, [2], "failed"),
        (3, [2, 1], True),
    ]
    assert after.attributes == [(1, [1], False)] * 4
    assert rewards == {"from_attribute": [1, 1], "Game": [1, 1]}


def test_the_benchmark_runs():
    assert isinstance(seconds_for_rollouts(count=2, tool_seconds=0.01), float)


@pytest.mark.timeout(180)
@pytest.mark.release
def test_the_example_trains(tokenizer, tmp_path):
    tiny_model(tokenizer).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")  # Has no tools.
    options = tmp_path, "--steps", "1", "--rollouts", "2", "--tokens", "4"
    command = [sys.executable, ROOT / "examples" / "grpo_agent.py", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"step 1: mean reward \S+, \S+ tool calls", result.stdout)
