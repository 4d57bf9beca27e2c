"""A reward that asks the model named `judge`. So small a judge is often wrong: use a larger one for real work."""

QUESTION = "{question} The right answer is {total}. A student replied: {reply!r}. Is the student right?"
VERDICTS = {"yes": 1.0, "no": 0.0}


async def judged_right(prompts, completions, answer, models):
    asked = [
        f"{QUESTION.format(question=prompt, total=total, reply=reply)} Answer Yes or No."
        for prompt, reply, total in zip(prompts, completions, answer, strict=True)
    ]
    verdicts = await models["judge"].achat(asked, max_new_tokens=1)
    # If the judge says neither, None leaves the episode out, which is better than a made-up score.
    return [VERDICTS.get(verdict.text.strip().lower()) for verdict in verdicts]
