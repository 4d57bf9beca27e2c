"""An advantage and a loss that read everything that is offered."""


def by_surprise(rewards, row, messages, turns, per_token, entropy, proximal_logprobs, scale=1.0):
    advantages = [
        scale * reward * row["weight"] + len(said) - turn + data["teacher_logprobs"] - before + spread
        for reward, said, turn, data, spread, before in zip(
            rewards, messages, turns, per_token, entropy, proximal_logprobs, strict=True
        )
    ]
    return advantages, {"size": len(rewards)}


def weighted(logprobs, advantages, row, messages, turns, per_token, entropy, bonus=0.5):
    factor = row["weight"] * len(messages) * 0.9**turns * per_token["teacher_logprobs"].exp()
    return -factor * advantages * logprobs - bonus * entropy, {"turn": turns, "messages": len(messages)}
