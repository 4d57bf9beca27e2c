"""How a reward is called: as TRL does it, as verl does, or as AReaL does."""

import collections
import functools
import inspect
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, SimpleNamespace
from typing import Any

from realsys.chat.messages import Message, arguments_of, calls_of, function_of
from realsys.data.rows import Row, lookup
from realsys.data.serialization import unpack
from realsys.data.templates import Prompt, as_messages, text_of
from realsys.errors import ConfigError
from realsys.models.named import NO_MODELS, NamedModels
from realsys.rewards.builtin import ANSWER_COLUMNS, Builtin
from realsys.rewards.outcome import RewardOutcome, as_number, is_reserved_metric

RewardCall = Callable[[], Any]


@dataclass
class Completion:
    text: str
    messages: list[Message] | None
    prompt_ids: list[int]
    output_ids: list[int]
    stop_reason: str
    # For the built-in rewards:
    last_turn: str = ""  # as written, after the thought's tag if the prompt had it
    answer: str | None = None  # what follows its thoughts, or None if they are unfinished
    own_tags: list[str] = field(default_factory=list)  # those of the model's format
    # For verl's and TRL's:
    turns: int = 1  # the model's replies
    has_environment: bool = False


@dataclass
class RewardInput:
    """One group, as one reward gets it."""

    row: Row
    prompt: Prompt | None
    answers: list[Completion]
    state: dict[str, Any]
    environments: list[Any] | None = None  # given only in the rollout worker, where they live
    models: NamedModels = field(default_factory=lambda: NO_MODELS)
    metrics: dict[str, list[float]] = field(default_factory=lambda: collections.defaultdict(list))
    extras: dict[str, list[Any]] = field(default_factory=lambda: collections.defaultdict(list))

    @classmethod
    def unpacked(cls, packed: bytes, models: NamedModels = NO_MODELS) -> "RewardInput":
        group = unpack(packed)
        answers = [Completion(**each) for each in group["answers"]]
        return cls(group["row"], group["prompt"], answers, group["state"], models=models)

    def log_metric(self, name: str, value: float) -> None:
        if (number := as_number(value)) is not None:
            self.metrics[str(name)].append(number)

    def log_extra(self, column: str, values: list[Any]) -> None:
        self.extras[str(column)].extend(values)


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.in_order = [each.name for each in named]
        self.names = set(self.in_order)
        self.required = [each.name for each in named if each.default is each.empty]


class RewardAdapter:
    """Calls a reward in one calling convention. By default there is one call for each answer."""

    chat_only = False
    takes_environments = False
    fixed: set[str] = set()  # parameters set by the reward's `args`, which a column must not override

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._function, self._signature = name, function, Signature(function)
        inner = function.func if isinstance(function, functools.partial) else function
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)

    def takes(self, name: str) -> bool:
        """Whether the reward has this parameter, or looks for it in its `**kwargs`."""
        return name in self._signature.names or (self._signature.takes_all and _has_literal(self._function, name))

    def needs(self) -> list[list[str]]:
        """The columns that the reward needs. A row must have at least one from each list."""
        raise NotImplementedError

    def calls(self, task: RewardInput) -> list[RewardCall]:
        raise NotImplementedError

    def outcomes(self, task: RewardInput, results: list[Any]) -> list[RewardOutcome]:
        """`results` has what each call returned or raised."""
        return [RewardOutcome.of(self.name, result) for result in results]

    def _call(self, task: RewardInput, *first: Any, named: dict[str, Any]) -> RewardCall:
        signature = self._signature
        named = named | {"models": task.models} if task.models else named
        wanted = {key: named[key] for key in named.keys() - self.fixed if signature.takes_all or key in signature.names}
        return functools.partial(self._function, *first, **wanted)


class TrlAdapter(RewardAdapter):
    GIVEN = ("prompts", "completions", "completion_ids", "stop_reason", "trainer_state", "log_metric", "log_extra")

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name, function)
        self.takes_environments = self.takes("environments")

    def needs(self) -> list[list[str]]:
        return [[name] for name in self._signature.required if name not in (*self.GIVEN, "environments")]

    def calls(self, task: RewardInput) -> list[RewardCall]:
        answers, count = task.answers, len(task.answers)
        prompt = as_messages(task.prompt) if self.chat_only and task.prompt else task.prompt
        # Completions take the prompt's format. With no prompt, they are messages if any episode has messages.
        chat = self.chat_only or isinstance(prompt, list) or (prompt is None and any(x.messages for x in answers))
        named = {
            "stop_reason": [each.stop_reason for each in answers],
            "trainer_state": SimpleNamespace(**task.state),
            "log_metric": task.log_metric,
            "log_extra": task.log_extra,
            **{column: [value] * count for column, value in task.row.items() if column != "prompt"},
            "prompts": [prompt] * count,
            "completions": [_trl_messages(each) if chat else last_reply(_conversation(each)) for each in answers],
            "completion_ids": [each.output_ids for each in answers],
        }
        if any(each.has_environment for each in answers):
            named["environments"] = task.environments or [_EnvironmentElsewhere()] * count
        elif "environments" in self._signature.required:
            named.setdefault("environments", [None] * count)
        return [self._call(task, named=named)]

    def outcomes(self, task: RewardInput, results: list[Any]) -> list[RewardOutcome]:
        (result,), count = results, len(task.answers)
        if isinstance(result, BaseException):
            failed = RewardOutcome.of(self.name, result)
            if isinstance(task.prompt, str) and "string indices" in str(result):
                failed.problem = f"{failed.problem}\nThe row's prompt is text, so each completion is text, not messages"
            elif self.takes_environments and not any(each.has_environment for each in task.answers):
                failed.problem = f"{failed.problem}\nIt takes `environments`, and this row's workflow has none"
            return [failed] * count
        listed = hasattr(result, "__iter__") and not isinstance(result, str | bytes | Mapping)
        values = list(result) if listed else None
        if values is None or len(values) != count:
            found = f"{result!r:.80}" if values is None else f"{len(values)} values"
            hint = ". If it makes the reward, give it args: {}" if callable(result) else ""
            problem = f"the reward {self.name} returned {found}, not a list with a value for each of {count}{hint}"
            return [RewardOutcome(problem=problem)] * count
        outcomes = [RewardOutcome.of(self.name, value) for value in values]
        for outcome in outcomes:
            for name, logged in task.metrics.items():
                outcome.metrics[f"rewards/{self.name}/{name}" if is_reserved_metric(name) else name] = statistics.fmean(
                    logged
                )
        for column, logged in task.extras.items():
            for outcome, value in zip(outcomes, logged, strict=False):
                outcome.add_extra(self.name, column, value)
        return outcomes


class VerlAdapter(RewardAdapter):
    GIVEN = ("data_source", "solution_str", "ground_truth", "extra_info")
    _GROUND_TRUTH_COLUMNS = list(dict.fromkeys(["reward_model.ground_truth", "ground_truth", *ANSWER_COLUMNS]))

    def needs(self) -> list[list[str]]:
        required = self._signature.required
        columns = [[name] for name in required if name not in self.GIVEN]
        return [self._GROUND_TRUTH_COLUMNS, *columns] if "ground_truth" in required else columns

    def calls(self, task: RewardInput) -> list[RewardCall]:
        row = task.row
        named = {
            **{column: value for column, value in row.items() if column in self._signature.names},
            "data_source": row.get("data_source"),
            "ground_truth": next(
                (each for column in self._GROUND_TRUTH_COLUMNS if (each := lookup(row, column)) is not None), None
            ),
        }
        calls = []
        for answer in task.answers:
            extra_info = row.get("extra_info") or {}
            if isinstance(extra_info, dict):
                # verl counts the prompt, each reply, and what is said between two replies.
                extra_info = extra_info | {"num_turns": 2 * answer.turns}
            calls.append(self._call(task, named=named | {"solution_str": answer.text, "extra_info": extra_info}))
        return calls

    def outcomes(self, task: RewardInput, results: list[Any]) -> list[RewardOutcome]:
        return [self._outcome(result) for result in results]

    def _outcome(self, result: Any) -> RewardOutcome:
        if not isinstance(result, Mapping):
            return RewardOutcome.of(self.name, result)
        if "score" not in result:
            return RewardOutcome(problem=f"the reward {self.name} gave {result!r:.80}, which has no 'score'")
        outcome = RewardOutcome.of(self.name, result["score"])
        for key, value in result.items():
            if key != "score":
                outcome.add_extra(self.name, str(key), value)
        return outcome


class ArealAdapter(RewardAdapter):
    def needs(self) -> list[list[str]]:
        return [[name] for name in self._signature.required if name not in self._signature.in_order[:4]]

    def calls(self, task: RewardInput) -> list[RewardCall]:
        prompt = "\n".join(map(text_of, as_messages(task.prompt or "")))
        named = {column: value for column, value in task.row.items() if column not in self._signature.in_order[:4]}
        return [self._call(task, prompt, x.text, x.prompt_ids, x.output_ids, named=named) for x in task.answers]


class BuiltinAdapter(RewardAdapter):
    _function: Builtin

    def needs(self) -> list[list[str]]:
        return [self._function.columns] if self._function.columns else []

    def calls(self, task: RewardInput) -> list[RewardCall]:
        reward = self._function
        replies = (each.last_turn if reward.sees_thoughts(each.own_tags) else each.answer for each in task.answers)
        return [functools.partial(reward.score, reply, task.row) for reply in replies]


class RewardModel:
    """The built-in `reward_model`: a named model's score of the prompt and the reply. It has TRL's form."""

    def __init__(self, model: str) -> None:
        self.model = str(model)

    async def __call__(self, prompts: list[Any], completions: list[Any], models: NamedModels) -> list[float]:
        for message in (message for reply in completions for message in reply):
            message.pop("reasoning_content", None)  # its content has the thoughts already
        conversations = [(prompt or []) + reply for prompt, reply in zip(prompts, completions, strict=True)]
        return await models[self.model].ascore(conversations)


class _EnvironmentElsewhere:
    """Stands in for an environment in a reward process, so that a reward that finds it in `**kwargs` fails clearly."""

    def __getattr__(self, name: str) -> Any:
        raise ConfigError("to use the environments, give the reward a parameter that is called `environments`")


def _has_literal(function: Callable[..., Any], text: str) -> bool:
    """Whether the function's own code has this string, as it does if it reads `kwargs["environments"]`."""
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    pending = [getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)]
    for code in pending:
        constants = code.co_consts if code else ()
        if text in constants:
            return True
        pending += [each for each in constants if isinstance(each, CodeType)]
    return False


def _trl_messages(answer: Completion) -> list[Message]:
    """The messages as TRL gives them: a call's arguments are a dict, and a tool's result has the tool's name."""
    messages, names = _conversation(answer), {}
    for message in messages:
        for call in calls_of(message):
            names[call.get("id")] = function_of(call).get("name")
            function_of(call)["arguments"] = arguments_of(call)
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
    return messages


def _conversation(answer: Completion) -> list[Message]:
    return [{"role": "assistant", "content": answer.text}] if answer.messages is None else answer.messages


def last_reply(messages: list[Message]) -> str:
    """The last assistant message, so that a tool's output is never scored as the answer."""
    return next((text_of(each) for each in reversed(messages) if each["role"] == "assistant"), "")
