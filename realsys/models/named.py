"""Named models as workflows and rewards see them. The calls themselves are made by whoever supplies `submit`."""

import asyncio
import contextlib
import hmac
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from realsys.errors import ConfigError, RealsysError, suggestion

# Takes a model's name, a method of `NamedModelClient`, its inputs and its options. Gives a result for each input.
SubmitCall = Callable[[str, str, list[Any], dict[str, Any]], "Future[list[Any]]"]
OnWait = Callable[[int], None]  # called with +1 as a call begins, and with -1 as it ends, in any thread


class ModelCallFailed(RealsysError):
    """A named model has refused an input, or has failed on it."""


class ModelUnavailable(ModelCallFailed):
    """A named model has not answered by its deadline, whatever the input."""


class UnknownModel(ConfigError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes


@dataclass(frozen=True)
class ModelReply:
    text: str  # what follows the thoughts
    thoughts: str
    stop_reason: str  # "stop" or "length"

    def __str__(self) -> str:
        return self.text


class NamedModel:
    """Each method takes one input, or a list of inputs, which then run together and give a list."""

    def __init__(self, name: str, submit: SubmitCall, on_wait: OnWait) -> None:
        self.name, self._submit, self._on_wait = name, submit, on_wait

    def chat(self, messages: Any, **sampling: Any) -> Any:
        """The ModelReply to a list of messages, or to a user's text. Greedy, unless `temperature` is given."""
        return self._call("chat", messages, sampling)

    def generate(self, prompt: Any, **sampling: Any) -> Any:
        """The ModelReply that continues a text or a list of token ids, without the chat template."""
        return self._call("generate", prompt, sampling)

    def logprobs(self, ids: Any, start: int = 1, images: Sequence[str] = ()) -> Any:
        """The log-probability of each of `ids[start:]`, given the tokens before it."""
        return self._call("logprobs", ids, {"start": start, "images": list(images)})

    def score(self, messages: Any) -> Any:
        """A score head's logit for a list of messages or a text; a list of logits if it has several labels."""
        return self._call("score", messages, {})

    async def achat(self, messages: Any, **sampling: Any) -> Any:
        return await self._acall("chat", messages, sampling)

    async def agenerate(self, prompt: Any, **sampling: Any) -> Any:
        return await self._acall("generate", prompt, sampling)

    async def alogprobs(self, ids: Any, start: int = 1, images: Sequence[str] = ()) -> Any:
        return await self._acall("logprobs", ids, {"start": start, "images": list(images)})

    async def ascore(self, messages: Any) -> Any:
        return await self._acall("score", messages, {})

    def _call(self, method: str, given: Any, options: dict[str, Any]) -> Any:
        inputs, is_batch = _as_batch(given)
        with self._waiting(method, inputs, options) as future:
            return _results(method, future.result(), is_batch)

    async def _acall(self, method: str, given: Any, options: dict[str, Any]) -> Any:
        inputs, is_batch = _as_batch(given)
        with self._waiting(method, inputs, options) as future:
            return _results(method, await asyncio.wrap_future(future), is_batch)

    @contextlib.contextmanager
    def _waiting(self, method: str, inputs: list[Any], options: dict[str, Any]) -> Iterator["Future[list[Any]]"]:
        future = self._submit(self.name, method, inputs, options)
        self._on_wait(+1)
        try:
            yield future
        finally:
            future.cancel()
            self._on_wait(-1)


class NamedModels(Mapping[str, NamedModel]):
    """A workflow's `engine.models`, and a reward's `models`."""

    def __init__(self, names: Iterable[str], submit: SubmitCall, on_wait: OnWait = lambda change: None) -> None:
        self._names, self.submit, self._on_wait = list(names), submit, on_wait

    def reporting_to(self, on_wait: OnWait) -> "NamedModels":
        """The same models, for a caller whose timeout must not run while it waits for one."""
        return NamedModels(self._names, self.submit, on_wait)

    def __getitem__(self, name: str) -> NamedModel:
        check_model_name(name, self._names)
        return NamedModel(name, self.submit, self._on_wait)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


NO_MODELS = NamedModels([], lambda *call: Future())


def check_model_name(name: str, names: Iterable[str]) -> None:
    if name not in (known := list(names)):
        hint = suggestion(str(name), known) or f"; add `models: {{{name}: {{path: ...}}}}` to the config"
        raise UnknownModel(f"there is no model {name!r} in `models`{hint}")


def server_key(run_key: str, name: str) -> str:
    """Each model's servers have a key of their own, so that a request to a stale address never reaches another."""
    return hmac.digest(run_key.encode(), name.encode(), "sha256").hex()


def _as_batch(given: Any) -> tuple[list[Any], bool]:
    """One input is a text, a list of messages or a list of ids. So a list of texts or of lists is a batch."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, str | list | tuple):
        raise ConfigError(f"a model takes a text, a list of messages or ids, or a list of those, not {given!r:.60}")
    if isinstance(given, str) or (given and not isinstance(given[0], str | list | tuple)):
        return [given], False
    return list(given), True


def _results(method: str, results: list[Any], is_batch: bool) -> Any:
    results = [ModelReply(**each) for each in results] if method in ("chat", "generate") else results
    return results if is_batch else results[0]
