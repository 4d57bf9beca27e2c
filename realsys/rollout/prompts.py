"""From a row's prompt to token ids."""

from typing import Any

from realsys.errors import ConfigError
from realsys.rollout.dataset import Dataset, Row
from realsys.runs.config import Data

_SLACK_TOKENS = 16  # for what a tokenizer adds to the bytes of a text


class Prompts:
    def __init__(self, tokenizer: Any, settings: Data, model_folder: str | None = None) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self.surveyed = 0  # rows; a large dataset takes minutes, which is no stall

    def prompt(self, row: Row) -> str | list[dict[str, Any]] | None:
        """Text or chat messages, as the model is to get them. None for a workflow's row that has no prompt."""
        return row.get(self._settings.prompt_key)

    def images(self, row: Row) -> list[str]:
        """In the order of their places in the prompt, each in base64."""
        return []

    def encode(self, row: Row) -> list[int]:
        return self._encode(row[self._settings.prompt_key])

    def too_long(self, dataset: Dataset, limit: int) -> list[int]:
        """The rows whose prompts have more than `limit` tokens. Raises for one that the chat template refuses."""
        found = []
        overheads: dict[tuple[str, ...], int] = {}
        for index in range(len(dataset)):
            prompt = dataset[index][self._settings.prompt_key]
            self.surveyed += 1
            roles = () if isinstance(prompt, str) else tuple(message["role"] for message in prompt)
            try:
                # A token is at least a byte, so most prompts are plainly short enough, given the template's share.
                if roles not in overheads:
                    overheads[roles] = len(self._encode(prompt)) + _SLACK_TOKENS
                if overheads[roles] + len(str(prompt).encode()) > limit and len(self._encode(prompt)) > limit:
                    found.append(index)
            except Exception as error:  # a template raises what it likes
                raise ConfigError(f"{dataset.where(index)}: its prompt can't be encoded: {error}") from None
        return found

    def _encode(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        tokenizer, settings = self._tokenizer, self._settings
        if isinstance(prompt, str):
            if not settings.chat or not tokenizer.chat_template:
                return tokenizer.encode(prompt, verbose=False)
            prompt = [{"role": "user", "content": prompt}]
        elif not tokenizer.chat_template:
            raise ValueError("it is a list of messages, and the model has no chat template")
        prefilled = prompt[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
        text = tokenizer.apply_chat_template(prompt, tokenize=False, **options | settings.chat_template_kwargs)
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)
