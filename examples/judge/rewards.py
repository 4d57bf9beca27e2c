"""The model named `judge` reads the result out of a reply. So small a judge needs examples; a larger one can grade."""

ASK = "Copy the result that this text states, or say none: {!r}"
EXAMPLES = {
    "First, let us write down 12 and 30, and then": "none",
    "12 + 30 = 42": "42",
    "To add 55 and 21, we have to look at the": "none",
    "The total is 76.": "76",
}


def conversation(reply):
    messages = []
    for text, result in EXAMPLES.items():
        messages += [{"role": "user", "content": ASK.format(text)}, {"role": "assistant", "content": result}]
    return [*messages, {"role": "user", "content": ASK.format(reply)}]


async def judged_right(completions, answer, models):
    verdicts = await models["judge"].achat([conversation(reply) for reply in completions], max_new_tokens=4)
    return [verdict.text.strip(". \n") == str(total) for verdict, total in zip(verdicts, answer, strict=True)]
