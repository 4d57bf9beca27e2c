"""Environments written with the real `verifiers` package, in both of its APIs."""

import asyncio
import logging
import signal
import sys
import types

import datasets
import openai
import pytest

from realsys.environments.verifiers import rows
from realsys.errors import ConfigError
from realsys.rollout.outages import is_service_error
from support.chat import Scripted, assert_exact, call, whole_text
from support.environments import check, play

vf, v1 = pytest.importorskip("verifiers"), pytest.importorskip("verifiers.v1")  # it has no release for Python 3.14

SUMS = datasets.Dataset.from_list([{"question": f"{n}+{n}?", "answer": str(2 * n), "info": {"n": n}} for n in (2, 3)])
ROW = {"prompt": [{"role": "user", "content": "2+2?"}], "answer": "4", "example_id": 0}
ENDED = []


def right(completion, answer, parser):
    return parser.parse_answer(completion) == answer


def as_number(completion):
    return int(completion[-1]["content"])


def shortest(completions) -> list[float]:
    lengths = [len(each[-1]["content"]) for each in completions]
    return [float(each == min(lengths)) / len(lengths) for each in lengths]


def judged(completions):
    raise ConnectionError("the judge is down")


def single(rewards=("right",), thinks=False, **options):
    parser = vf.ThinkParser() if thinks else vf.Parser()
    rubric = vf.Rubric([globals()[name] for name in rewards], [2.0] * len(rewards), parser)
    return vf.SingleTurnEnv(dataset=SUMS, rubric=rubric, parser=parser, **options)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def with_tools():
    return vf.ToolEnv(dataset=SUMS, tools=[add], rubric=vf.Rubric([right]))


class Guessing(vf.MultiTurnEnv):
    def __init__(self, **options):
        super().__init__(dataset=SUMS, rubric=vf.Rubric([right]), max_turns=3, **options)

    async def env_response(self, messages, state):
        guess = messages[-1].content
        if guess == "crash":
            raise vf.SandboxError("the sandbox is gone")
        await asyncio.sleep(60 * (guess == "hang"))
        state["final_env_response"] = [vf.UserMessage(content="Yes.")] if guess == state["answer"] else None
        return [vf.UserMessage(content="No.")]

    @vf.teardown
    async def end(self):
        ENDED.append(self)


def classic(name, *engines, row=ROW, **args):
    return play("verifiers", row, *engines, environment=f"{__name__}:{name}", args=args)


def installed(monkeypatch, name, **members):
    module = types.ModuleType(name)
    vars(module).update(members, __all__=list(members), __spec__=types.SimpleNamespace(name=name))
    monkeypatch.setitem(sys.modules, name, module)


def test_an_id_gives_the_environments_rows_prompt_and_rubric(monkeypatch):
    installed(monkeypatch, "my_sums", load_environment=single)
    settings, before = (
        {"environment": "me/my-sums", "args": {"system_prompt": "Add."}},
        signal.getsignal(signal.SIGTERM),
    )
    first, second = rows(**settings)
    assert (second["answer"], second["info"], len(rows(**settings, size=1))) == ("6", {"n": 3}, 1)
    engines = Scripted("4"), Scripted("5"), Scripted("")
    episodes = play("verifiers", first, *engines, **settings)
    assert [(each.reward, each.metrics["right"]) for each in episodes] == [(2, 1), (0, 0), (0, 0)]
    assert whole_text(engines[0], episodes[0].samples[0]) == "<system>Add.<end>\n<user>2+2?<end>\n<assistant>4<end>"
    assert signal.getsignal(signal.SIGTERM) is before
    with pytest.raises(ConfigError, match="has no eval dataset"):
        rows(**settings, split="eval")


def test_tool_and_multi_turn_loops_are_one_sample_of_the_sampled_ids():
    (used,) = classic("with_tools", engine := Scripted("the " + call("add", a=1), call("add", a=1, b=41), "4"))
    assert_exact(engine, used)
    assert (len(used.samples), used.reward, used.metrics["add_calls"]) == (1, 1, 2)
    assert "42" in whole_text(engine, used.samples[0])
    guessed, cut = classic("Guessing", engine := Scripted("these", "4"), Scripted("these", "4", context=40))
    assert_exact(engine, guessed)
    assert (len(guessed.samples), guessed.reward, guessed.metrics["num_turns"]) == (1, 1, 2)
    assert (cut.reward, cut.samples[0].stop_reason, len(ENDED)) == (0, "length", 1)


def test_thoughts_stay_in_the_content_only_for_an_environment_that_reads_them_there():
    for thinks in (False, True):
        assert classic("single", Scripted("<think>5?</think>4"), thinks=thinks)[0].reward == 2


def test_a_group_rubric_sees_the_episodes_that_did_not_fail_even_with_one_agent_at_a_time():
    engines = Scripted("aaa"), Scripted(RuntimeError("no token came")), Scripted("a", delay=0.05)
    for engine in engines:
        engine._workflow_context.max_agents = 1
    long, failed, short = classic("single", *engines, rewards=["shortest"])
    assert (long.reward, short.reward) == (0, 1) and "no token came" in failed


def test_a_failure_is_never_a_score():
    scored, failed = classic("single", Scripted("4"), Scripted("four"), rewards=["right", "as_number"])
    assert scored.reward == 10 and "invalid literal for int()" in failed
    assert all(map(is_service_error, classic("single", Scripted("4"), Scripted("5"), rewards=["judged"])))
    crashed, hung = classic("Guessing", Scripted("crash")) + classic("Guessing", Scripted("hang"), timeout_seconds=0.2)
    assert "the sandbox is gone" in crashed and "timeout_seconds" in hung
    logging.disable()
    try:
        assert "logging is disabled" in classic("single", Scripted("four"), rewards=["as_number"])[0]
    finally:
        logging.disable(logging.NOTSET)


class SumData(v1.TaskData):
    answer: int


class Sum(v1.Task[SumData]):
    @v1.reward(weight=2)
    async def exact(self, trace):
        return float(int(trace.last_reply) == self.data.answer)

    @v1.metric
    async def replies(self, trace):
        return trace.num_turns


class Sums(v1.Taskset[Sum, v1.TasksetConfig]):
    def load(self):
        return [Sum(SumData(idx=n, prompt=f"{n}+{n}?", answer=2 * n), self.config.task) for n in range(3)]


class Twice(v1.Harness[v1.HarnessConfig]):
    """In this process, since the built-in harnesses install their packages from the network."""

    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        messages = [{"role": "user", "content": data.prompt}]
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            for _ in range(2):
                reply = await client.chat.completions.create(model=ctx.model, messages=messages)
                messages += [reply.choices[0].message, {"role": "user", "content": "Sure?"}]
        return v1.ProgramResult(0, "", "")


def test_a_taskset_runs_in_its_own_harness(monkeypatch, tmp_path):
    installed(monkeypatch, "my_tasks", Sums=Sums, Twice=Twice)
    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path)
    settings = {"environment": "my-tasks", "args": {"agent": {"runtime": {"type": "subprocess"}}}}
    *_, row = rows(**settings)
    engines = Scripted("these", "4"), Scripted("4", "5"), Scripted("4", "four")
    good, bad, failed = play("verifiers", row, *engines, **settings)
    assert_exact(engines[0], good)
    assert (len(good.samples), good.reward, good.metrics["exact"], good.metrics["replies"]) == (1, 2, 1, 2)
    assert bad.reward == 0 and "invalid literal for int()" in failed
    with pytest.raises(ConfigError, match=r"args\.agent\.runtime must be given"):
        check("verifiers", environment="my-tasks")


def test_bad_input_is_refused_before_the_run(monkeypatch):
    with pytest.raises(ConfigError, match="'me/none' is not installed"):
        check("verifiers", environment="me/none")
    with pytest.raises(ConfigError, match="should return a verifiers Environment"):
        check("verifiers", environment="builtins:dict")
    monkeypatch.setitem(sys.modules, "verifiers", None)
    with pytest.raises(ConfigError, match=r"workflow: install realsys with its \[verifiers\] extra"):
        check("verifiers", environment="gsm8k")
