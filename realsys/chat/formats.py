"""The table of tool-call formats. A model gets the first entry that reads back a call that its template renders.

`calls` and `thoughts` are fields of a transformers response template, as described in
https://huggingface.co/docs/transformers/main/en/chat_response_parsing
"""

# ruff: noqa: RUF001 - DeepSeek's tokens have full-width bars

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Field = dict[str, Any]
Functions = list[dict[str, Any]]  # calls, each as {"name": ..., "arguments": {...}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _write_hermes(calls: Functions) -> str:
    return "\n".join(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)


@dataclass(frozen=True)
class ToolFormat:
    # Either the opening pattern has a group called `name` and the body is the arguments, or the body is whole calls.
    calls: Field
    # Text that only a call has. A reply in which it is left over has a malformed call.
    marker: str = ""
    # For a model that does not think between one of the pairs in `thoughts.TAGS`.
    thoughts: Field | None = None
    # The rest of the reply. Whatever its closing pattern matches is markup, and is dropped.
    content: Field | None = None
    # Rewrites a call's body into a syntax that transformers parses.
    rewrite: Callable[[str], str] = str
    # Only for a template that does not render `tool_calls`: text in its source that reveals the format, if the
    # marker does not, and how to write earlier calls into a message's text.
    hint: str = ""
    write: Callable[[Functions], str] = _write_hermes


def _tagged(opening: str, closing: str, argument: str) -> Field:
    """Calls with one tag for each argument, whose pattern has the groups `key` and `value`."""
    content_args = {"tag_pattern": argument}
    return {"open_pattern": opening, "close_pattern": closing, "content": "xml-inline", "content_args": content_args}


def _python_calls(calls: Functions, separator: str) -> str:
    def listed(arguments: Any) -> str:
        return ", ".join(f"{k}={_json(v)}" for k, v in arguments.items()) if isinstance(arguments, dict) else arguments

    return separator.join(f"{call['name']}({listed(call['arguments'])})" for call in calls)


_PYTHON_TOKEN = re.compile(
    r"""(?P<quote>'{3}|"{3}|['"])(?P<text>(?:\\.|[^\\])*?)(?P=quote)(?=\s*[,:)\]}])  # some templates escape no quotes
      | (?P<word>[\w.-]+)(?:\s*(?P<then>[(=]))?
      | (?P<close>\))(?P<next>\s*\n(?=\s*\w))?
      | ,(?=\s*[)\]}])""",
    re.DOTALL | re.VERBOSE,
)
_ESCAPE = re.compile(r"""(?P<kept>\\(?:[\\"bfnrt]|u[0-9a-fA-F]{4}))|\\(?P<quote>')|[\\"\0-\x1f]""")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def _python_to_json(body: str) -> str:
    """Turn Python calls with keyword arguments, in a list or a line each, into a JSON list.

    transformers' `python-call-list` refuses what LFM2's and OLMo's templates write: raw newlines, and no brackets.
    """

    def convert(token: re.Match[str]) -> str:
        if token["quote"]:
            return '"' + _ESCAPE.sub(lambda x: x["kept"] or x["quote"] or json.dumps(x[0])[1:-1], token["text"]) + '"'
        if token["close"]:
            return "}}," if token["next"] else "}}"
        if token["then"]:
            return f'{{"name": "{token["word"]}", "arguments": {{' if token["then"] == "(" else f'"{token["word"]}":'
        return _CONSTANTS.get(token["word"], token["word"] or "")

    body = _PYTHON_TOKEN.sub(convert, body.strip())
    return body if body.startswith("[") else f"[{body}]"


def _write_deepseek(calls: Functions) -> str:
    written = (
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{call['name']}\n```json\n{_json(call['arguments'])}\n```<｜tool▁call▁end｜>"
        for call in calls
    )
    return "<｜tool▁calls▁begin｜>" + "\n".join(written) + "<｜tool▁calls▁end｜>"


_JSON_CALL = r'(?=\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)"\s*:)'
_DEEPSEEK_OPEN = r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>"
_DEEPSEEK_CLOSE = r"<｜tool▁call▁end｜>(?:\s*<｜tool▁calls▁end｜>)?"
_NEXT_MESSAGE = r"(?:<\|start\|>assistant)?"

# Every model may also use these two: the first is what a template without tools is taught, and the second is a reply
# that is nothing but a call, as a forced `tool_choice` gives.
HERMES = ToolFormat(
    {"open_pattern": r"<tool_call>(?=\s*[{\[])", "close": "</tool_call>", "content": "json"}, "<tool_call>"
)
BARE_JSON = ToolFormat({"open_pattern": rf"{_JSON_CALL}(?<=(?:\A|</think>)\s*)", "content": "json"})

FORMATS: dict[str, ToolFormat] = {
    "qwen3_coder": ToolFormat(  # also Qwen3.5 and Nemotron 3
        _tagged(
            r"(?:<tool_call>\s*)?<function=(?P<name>[^<>\s]+)>",
            r"</function>(?:\s*</tool_call>)?|</tool_call>",
            r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>(?:(?!\n<parameter=).)*?)\n?</parameter>",
        ),
        "<function=",
    ),
    "minicpm5": ToolFormat(
        _tagged(
            r'<function name="(?P<name>[^"]+)">',
            "</function>",
            r'<param name="(?P<key>[^"]+)">(<!\[CDATA\[)?(?P<value>.*?)(?(2)\]\]>)</param>',
        ),
        '<function name="',
    ),
    "glm": ToolFormat(  # also Laguna
        _tagged(
            r"<tool_call>\s*(?P<name>[\w.:-]+)",
            "</tool_call>",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>",
        ),
        "<arg_key>",
    ),
    "hermes": HERMES,  # Qwen2.5 and Qwen3
    "mistral": ToolFormat(
        {
            "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[\w.:-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{))",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
        },
        "[TOOL_CALLS]",
    ),
    "mistral_nemo": ToolFormat({"open": "[TOOL_CALLS]", "content": "json"}, "[TOOL_CALLS]"),
    "deepseek_v3": ToolFormat(
        {
            "open_pattern": _DEEPSEEK_OPEN + r"function<｜tool▁sep｜>(?P<name>[^\s<]+)\s*```(?:json)?",
            "close_pattern": r"(?:```\s*)?" + _DEEPSEEK_CLOSE,
            "content": "json",
        },
        "<｜tool▁call▁begin｜>",
        write=_write_deepseek,
    ),
    "deepseek_v3_1": ToolFormat(
        {
            "open_pattern": _DEEPSEEK_OPEN + r"(?P<name>[^\s<]+)<｜tool▁sep｜>",
            "close_pattern": _DEEPSEEK_CLOSE,
            "content": "json",
        },
        "<｜tool▁call▁begin｜>",
    ),
    "deepseek_v4": ToolFormat(
        _tagged(
            r'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="(?P<name>[^"]+)">',
            r"</｜DSML｜ ?invoke>(?:\s*</｜DSML｜ ?\w*calls>)?",
            r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?:true|false)">(?P<value>.*?)'
            r"</｜DSML｜ ?parameter>",
        ),
        "<｜DSML｜",
    ),
    "gpt_oss": ToolFormat(
        {
            # The template names the function before the channel, and the model mostly after it.
            "open_pattern": _NEXT_MESSAGE + r"(?:<\|channel\|>\w+)? ?to=(?:functions\.)?(?P<name>[^\s<]+)"
            r"(?:\s*<\|channel\|>\w+)? ?(?:<\|constrain\|>)?\w*<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
            "content": "json",
        },
        "to=functions.",
        thoughts={"open_pattern": _NEXT_MESSAGE + r"<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
        content={"close_pattern": _NEXT_MESSAGE + r"<\|channel\|>\w+(?: ?<\|constrain\|>\w+)?<\|message\|>|<\|end\|>"},
    ),
    "gemma4": ToolFormat(
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[^\s{<]+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        "<|tool_call>",
    ),
    "lfm2": ToolFormat(
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "json"},
        "<|tool_call_start|>",
        rewrite=_python_to_json,
        hint="List of tools: ",
        write=lambda calls: f"<|tool_call_start|>[{_python_calls(calls, ', ')}]<|tool_call_end|>",
    ),
    "olmo3": ToolFormat(
        {"open": "<function_calls>", "close": "</function_calls>", "content": "json"},
        "<function_calls>",
        rewrite=_python_to_json,
        write=lambda calls: "<function_calls>" + _python_calls(calls, "\n") + "</function_calls>",
    ),
    "phi4_mini": ToolFormat(  # also Granite 3
        {"open_pattern": r"<\|tool_call\|>|\bfunctools(?=\[\s*\{)", "close": "<|/tool_call|>", "content": "json"},
        "<|tool_call|>",
        hint="<|/tool|>",
        write=lambda calls: f"<|tool_call|>{_json(calls)}<|/tool_call|>",
    ),
    "inkling": ToolFormat(
        {
            "open_pattern": r"(?:\A|<\|message_model\|>)[\w.-]*<\|content_invoke_tool_json\|>",
            "close": "<|end_message|>",
            "content": "json",
        },
        "<|content_invoke_tool_json|>",
        thoughts={"open": "<|content_thinking|>", "close": "<|end_message|>"},
        content={"close": ["<|message_model|>", "<|content_text|>", "<|end_message|>"]},
    ),
    "muse": ToolFormat(
        _tagged(
            rf"(?:{_NEXT_MESSAGE} ?to=[^\s<]+<\|message\|>)?(?:<atem:function_calls>\s*)?"
            r'<atem:invoke name="(?P<name>[^"]+)">',
            r"</atem:invoke>(?:\s*</atem:function_calls>)?(?:<\|eom\|>)?",
            r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        "<atem:invoke",
        thoughts={"open_pattern": _NEXT_MESSAGE + r" ?to=self<\|message\|>", "close": "<|eom|>"},
        content={"close_pattern": _NEXT_MESSAGE + r" ?to=[^\s<]+<\|message\|>|<\|eom\|>"},
    ),
    # Last, since it would also find the JSON inside the other formats' tags.
    "llama3": ToolFormat(
        {
            "open_pattern": rf"(?:<\|python_tag\|>\s*)?{_JSON_CALL}",
            "close_pattern": rf"(?<=\}})\s*[;\n]\s*{_JSON_CALL}",
            "content": "json",
        },
        "<|python_tag|>",
    ),
}
