"""Loads a reward from its settings, and wraps it in the adapter for its calling convention."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from realsys.errors import ConfigError, suggestion
from realsys.loading import load_object
from realsys.rewards.adapters import (
    ArealAdapter,
    BuiltinAdapter,
    RewardAdapter,
    RewardModel,
    Signature,
    TrlAdapter,
    VerlAdapter,
)
from realsys.rewards.builtin import BUILTIN

_ADAPTERS: dict[str, type[RewardAdapter]] = {"trl": TrlAdapter, "verl": VerlAdapter, "areal": ArealAdapter}
_ENVIRONMENT_REWARDS = {"reasoning_gym": "realsys.environments.reasoning_gym:ReasoningGym"}


def load_reward(path: str, name: str, form: str | None = None, args: dict[str, Any] | None = None) -> RewardAdapter:
    if path == "reward_model":
        adapter = TrlAdapter(name, _make(path, RewardModel, args or {}))
        adapter.chat_only = True
        return adapter
    if ":" not in path:
        if not (kind := load_object(_ENVIRONMENT_REWARDS[path]) if path in _ENVIRONMENT_REWARDS else BUILTIN.get(path)):
            hint = suggestion(path, [*BUILTIN, *_ENVIRONMENT_REWARDS, "reward_model"])
            raise ConfigError(f"{path!r} is not of the form module:name or file.py:name, nor built in{hint}")
        return BuiltinAdapter(name, _make(path, kind, args or {}))
    function, fixed = load_object(path), {}
    if callable(function) and _is_factory(function, args):
        function = _make(path, function, args or {})
    elif callable(function) and args:
        _check_names(path, function, args)
        function, fixed = functools.partial(function, **args), args
    if not callable(function):
        raise ConfigError(f"{path} is not a function, and does not make one")
    reward = _ADAPTERS[form or _detect_convention(path, Signature(function))](name, function)
    # The rewards that ship with TRL accept only chat messages, so text is converted for them.
    reward.chat_only = path.startswith(("trl.rewards:", "trl.rewards."))
    reward.fixed = set(fixed)
    return reward


def _is_factory(function: Callable[..., Any], args: dict[str, Any] | None) -> bool:
    if inspect.isclass(function) or "Callable" in str(inspect.signature(function).return_annotation):
        return True
    signature = Signature(function)
    is_reward = signature.takes_all or signature.names & {*TrlAdapter.GIVEN, *VerlAdapter.GIVEN}
    return args is not None and not is_reward and set(signature.required) <= set(args)


def _make(path: str, factory: Callable[..., Any], args: dict[str, Any]) -> Any:
    _check_names(path, factory, args)
    if missing := [name for name in Signature(factory).required if name not in args]:
        raise ConfigError(f"{path} needs args: {{{', '.join(f'{name}: ...' for name in missing)}}}")
    return factory(**args)


def _check_names(path: str, function: Callable[..., Any], args: dict[str, Any]) -> None:
    signature = Signature(function)
    if not signature.takes_all and (unknown := [name for name in args if name not in signature.names]):
        raise ConfigError(f"{path} takes no argument {unknown[0]!r}{suggestion(unknown[0], signature.names)}")


def _detect_convention(path: str, signature: Signature) -> str:
    if "prompt" in signature.required:  # TRL's convention passes only `prompts`
        raise ConfigError(f"{path} takes 'prompt', not 'prompts'. If it scores one sample, as AReaL's do: form: areal")
    return "verl" if "solution_str" in signature.names and "completions" not in signature.names else "trl"
