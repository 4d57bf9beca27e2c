"""An agent that knows nothing of realsys: it asks, has the answer boiled down to a number, and scores that."""

import re

import openai


def last_number(text):
    """After any thoughts, with its sign and decimals: -57, 3.57 and 1,057 are not 57."""
    answer = text.rpartition("</think>")[2]
    numbers = re.findall(r"(?:(?<!\d)-)?\d+(?:,\d{3})*(?:\.\d+)?", answer)
    return float(numbers[-1].replace(",", "")) if numbers and "<think>" not in answer else None


async def solve(row, base_url, api_key):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        messages = [{"role": "user", "content": row["prompt"]}]
        first = await client.chat.completions.create(model="any", messages=messages, max_tokens=16)
        messages += [first.choices[0].message, {"role": "user", "content": "Reply with only the number."}]
        second = await client.chat.completions.create(model="any", messages=messages, max_tokens=16)
    final = second.choices[0]
    right = last_number(final.message.content) == float(row["answer"])
    finished = final.finish_reason == "stop"
    return {"reward": 0.2 * right + 0.2 * finished + 0.6 * (right and finished), "right": right and finished}
