"""Finds what is going wrong with a run's learning, with the evidence and a setting to try.

Skipped updates are reported wherever they happened. Every other finding is about the run's latest steps, so it goes
away once the run recovers. Each needs both a large effect and more evidence than noise would give.
"""

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from realsys.config import RunConfig
from realsys.report.record import Line
from realsys.report.trends import Rise, Series, lower_bound, medians_at_ends, scatter
from realsys.rollout.workflows.multi_turn import DEFAULT_MAX_TURNS

_LEAST_STEPS, _MOST_STEPS = 5, 50  # "the latest steps" are the last quarter of the run, within these bounds
_EQUAL_GROUPS = 0.7  # the share of groups with equal rewards that is a finding. Healthy runs often have half
_CUT_OFF = 0.25  # the share of cut-off answers that is a finding
_SOLVED = 0.8  # of the best reward
_ENTROPY_FALL, _LOW_ENTROPY = 5, 0.3  # a factor, and nats per token
_GAP_GROWTH, _NOTABLE_GAP = 3, 0.03  # a factor, and nats per token: rounding in bfloat16 stays below this
_FLOAT32_GAP = 1e-3  # the probe's gap is below this in float32
_EVAL_ERRORS = 3.3  # standard errors. More than 3, since the best of several evaluations is compared with the last
_ASSUMED_ROWS = 128  # of an evaluation set whose answers are not in the run folder
_DIFFERENCE = "sampling/sampling_logp_difference/mean"


class Finding(NamedTuple):
    kind: str
    title: str
    evidence: str
    setting: str  # an override, or "" where no setting would help
    reason: str
    metrics: list[str]
    steps: tuple[int, int]  # the first and the last


class _TrainingData(NamedTuple):
    """All of a run's training data, or one of its named sources."""

    name: str  # "" for all
    source: str  # the source whose settings apply
    run: RunConfig  # with that source's own reward, workflow and sampling

    def metric(self, name: str) -> str:
        return f"sources/{self.name}/{name}" if self.name else name

    def titled(self, title: str) -> str:
        return f"{title} (source {self.name})" if self.name else title


def find_problems(run: RunConfig, metrics: list[Line], eval_rows: Mapping[str, int]) -> list[Finding]:
    """Causes come before their effects. `eval_rows` has the size of each evaluation set, by name, where it is known."""
    found = [_skipped_updates(run, metrics)]
    if not run.trainer.is_supervised:
        parts = _parts(run)
        counted = [parts[0]._replace(name="")] if run.rejects_equal else parts  # rejections are not counted by source
        equal = [_equal_rewards(run, part, metrics) for part in counted]
        is_solved = all(each and each.kind == "solved" for each in equal)  # then a low entropy is no fault
        found += [_growing_gap(run, metrics), *_falling_evaluations(run, metrics, eval_rows)]
        found += [_cut_off(run, part, metrics) for part in parts]
        found += [None if is_solved else _collapsing_entropy(run, metrics, eval_rows), *equal]
    return [each for each in found if each]


def skipped_steps(metrics: list[Line]) -> list[int]:
    """The steps that skipped an update, or whose loss or gradient was not finite."""
    return [x["step"] for x in metrics if x.get("skipped_updates") or None in (x.get("loss", 0), x.get("grad_norm", 0))]


def _skipped_updates(run: RunConfig, metrics: list[Line]) -> Finding | None:
    if not (steps := skipped_steps(metrics)):
        return None
    total, updates = sum(line["step"] > 0 for line in metrics), sum(Series.of(metrics, "skipped_updates").values)
    evidence = f"The loss or the gradient was not finite in {len(steps)} of {total} steps, {_at(steps[0], steps[-1])}."
    if updates:
        evidence += f" Updates skipped: {updates:.0f}."
    if own := " and ".join(f"trainer.{name}" for name in run.trainer.own_functions):
        setting, reason = "", f"Look in your own {own} for a division by zero, a log of zero or an overflow."
    else:
        setting, reason = _half_the_rate(run), "small updates overflow less. Check the size of the rewards too."
    title = "Updates were skipped" if updates else "The loss was not finite"
    names = ["loss", "grad_norm", "skipped_updates"]
    return Finding("skipped", title, evidence, setting, reason, names, (steps[0], steps[-1]))


def _equal_rewards(run: RunConfig, part: _TrainingData, metrics: list[Line]) -> Finding | None:
    """A group whose rewards are all equal has no advantage, unless a critic or the user's own function gives one."""
    if not run.trainer.needs_reward or run.trainer.advantage not in ("grpo", "dr_grpo", "rloo"):
        return None
    if run.rejects_equal:  # such groups never reach a batch
        rejected = Series.of(metrics, name := "rollouts/rejected")
        shares = Series(rejected.steps, [abs(x) / (abs(x) + run.trainer.batch_size) for x in rejected.values])
    else:
        shares = Series.of(metrics, name := part.metric("frac_reward_zero_std"))
    if not (stretch := _stays_above(shares, _EQUAL_GROUPS, 0.5, _groups_per_step(run, part, metrics))):
        return None
    if not (rewards := Series.of(metrics, part.metric("reward"))).steps:
        return None
    reward, best = _latest(rewards).mean, _best_reward(part.run, rewards)
    fate = "were rejected" if run.rejects_equal else "had equal rewards, which give no gradient,"
    evidence = f"{stretch.mean:.0%} of the groups {fate} {_at(*stretch.span)}. The mean reward is {reward:.3g}"
    evidence += f", where {best:.3g} counts as solved."
    if _is_near(reward, best):
        kind, title = "solved", "Most prompts are solved, so little is left to learn"
        setting, reason = _for_solved_prompts(run, _latest(shares).mean)
    else:
        kind, title = "no_signal", "Most groups give no learning signal"
        setting, reason = _for_unsolved_prompts(run, part)
    return Finding(kind, part.titled(title), evidence, setting, reason, [name, part.metric("reward")], stretch.span)


def _for_solved_prompts(run: RunConfig, equal_share: float) -> tuple[str, str]:
    if run.rejects_equal or run.rollout.group_size == 1 or equal_share > 0.95:  # rejecting would leave no batch
        return "", "Stop the run, or give it harder prompts in data.train."
    return "rollout.reject_equal=true", "batches then hold only the prompts that still teach. Or add harder prompts."


def _for_unsolved_prompts(run: RunConfig, part: _TrainingData) -> tuple[str, str]:
    check = "Check with `realsys eval` that the reward accepts a right answer, or begin with easier prompts."
    if part.run.sampling.temperature < 0.7 and run.rollout.group_size > 1:
        return f"{_sampling_key(run, part, 'temperature')}=1.0", f"answers would differ more. {check}"
    if run.rollout.group_size > 256:
        return "", check
    size = max(8, 2 * run.rollout.group_size)
    return f"rollout.group_size={size}", f"a larger group is more likely to hold a better answer. {check}"


def _best_reward(run: RunConfig, rewards: Series) -> float:
    """No reward declares its maximum. So assume that each gives 1 at most, unless the config or the run says more."""
    weights = sum(each.weight for each in run.reward if each.weight > 0) or 1.0
    assumed = weights if run.eval.pass_reward == 1 else run.eval.pass_reward
    starts = range(0, len(rewards.values), _LEAST_STEPS)
    return max(assumed, *(statistics.fmean(rewards.values[start : start + _LEAST_STEPS]) for start in starts))


def _is_near(reward: float, best: float) -> bool:
    return reward >= best - (1 - _SOLVED) * abs(best)


def _collapsing_entropy(run: RunConfig, metrics: list[Line], eval_rows: Mapping[str, int]) -> Finding | None:
    """Entropy falls in any run that learns. That is a problem only if the reward then stalls short of its best."""
    entropy = Series.of(metrics, "entropy")
    if not run.trainer.needs_reward or not (ends := medians_at_ends(entropy.values)):
        return None  # a distilled model is meant to become as certain as its teacher
    early, late = ends
    if not late < (level := min(_LOW_ENTROPY, early / _ENTROPY_FALL)):
        return None
    low, rewards = entropy.since_below(level), Series.of(metrics, "reward")
    if len(low.steps) < 2 * _LEAST_STEPS or not rewards.steps:  # too early to tell a stall from noise
        return None
    span, middle = low.span, rewards.steps[len(rewards.steps) // 2]
    reward, best = _latest(rewards).mean, _best_reward(run, rewards)
    rows = sum(eval_rows.values()) or run.eval.limit or _ASSUMED_ROWS
    if _is_near(reward, best) or _improves([line for line in metrics if line["step"] >= middle], rows):
        return None
    evidence = f"It fell from {early:.3g} to {late:.3g} nats a token, and has been low since step {span[0]}."
    evidence += f" The reward is {reward:.3g} of {best:.3g}, with no clear rise since step {middle}."
    setting = f"trainer.entropy_coef={max(0.005, 2 * run.trainer.entropy_coef):.3g}"
    reason = "a bonus for entropy keeps the model exploring. A lower trainer.lr also slows the fall."
    return Finding("entropy", "Entropy is collapsing", evidence, setting, reason, ["entropy", "reward"], span)


def _improves(metrics: list[Line], eval_rows: int) -> bool:
    """Evaluations count too, since a filter or a curriculum can hold the training reward level."""
    rise, evaluations = Rise.of(Series.of(metrics, "reward").values), Series.of(metrics, "eval/reward")
    misses = Series(evaluations.steps, [1 - value for value in evaluations.values])
    return bool((rise and rise.exceeds(2)) or _fall(misses, eval_rows))


def _cut_off(run: RunConfig, part: _TrainingData, metrics: list[Line]) -> Finding | None:
    name, sampling = part.metric("completions/clipped_ratio"), part.run.sampling
    shares, groups = Series.of(metrics, name), _groups_per_step(run, part, metrics)
    # The answers of a group tend to be cut off together, so a group counts as one trial.
    if sampling.ignore_eos or not (stretch := _stays_above(shares, _CUT_OFF, 0.1, groups)):
        return None
    evidence = f"{stretch.mean:.0%} of the answers reached the length limit {_at(*stretch.span)}."
    longest = max(_latest(Series.of(metrics, "completions/max_length")).values, default=math.inf)
    if max_turns := _binding_turn_limit(part, metrics, _latest(shares).mean):
        evidence += f" They seem to end at the limit of {max_turns} turns."
        workflow = "workflow" if part.run.workflow == run.workflow else f"data.train.{part.source}.workflow"
        setting, reason = f"{workflow}.args.max_turns={2 * max_turns}", "conversations could then finish."
    elif longest >= sampling.max_new_tokens:
        setting = f"{_sampling_key(run, part, 'max_new_tokens')}={2 * sampling.max_new_tokens}"
        reason = "an answer that is cut off is scored as it stands."
        if run.trainer.needs_reward and not run.trainer.penalises_length:
            reason += " If the answers ramble instead, trainer.overlong_tokens penalises their length."
    else:
        evidence += f" The longest had {longest:.0f} of {sampling.max_new_tokens} tokens, so the context is the limit."
        if context := run.server.max_context:
            setting, reason = f"server.max_context={2 * context}", "or as much as the model allows."
        else:
            setting, reason = "", "Shorten the prompts and tool results, or serve a longer context."
    names = [name, part.metric("completions/mean_length")]
    return Finding("cut_off", part.titled("Answers are cut off"), evidence, setting, reason, names, stretch.span)


def _binding_turn_limit(part: _TrainingData, metrics: list[Line], cut_share: float) -> int | None:
    """`max_turns`, if conversations have about as many turns as they would if that limit cut them off."""
    workflow, turns = part.run.workflow, _latest(Series.of(metrics, part.metric("turns")))
    if not workflow or workflow.path != "multi_turn" or not turns.steps:
        return None
    limit = workflow.args.get("max_turns", DEFAULT_MAX_TURNS)
    return limit if isinstance(limit, int) and turns.mean >= 1 + 0.9 * cut_share * (limit - 1) else None


def _growing_gap(run: RunConfig, metrics: list[Line]) -> Finding | None:
    """The gap on sampled tokens comes from staleness and from rounding. The probe's comes from rounding alone."""
    # The gap grows in any run until staleness and the learning rate have reached their usual values.
    staleness = Series.of(metrics, "staleness/max")
    usual_staleness = max(staleness.values[: max(_LEAST_STEPS, len(staleness.values) // 5)], default=0)
    settled = run.trainer.warmup_steps + int(min(usual_staleness, run.rollout.max_staleness))
    grown = {name: each for name in (_DIFFERENCE, "logprob_gap") if (each := _grown(metrics, name, settled))}
    if not grown:
        return None
    name, (early, late, span) = next(iter(grown.items()))
    tokens = "sampled tokens" if name == _DIFFERENCE else "the probe"
    evidence = f"On {tokens}, the mean difference of their log-probabilities rose from {early:.2g} to {late:.2g}, "
    evidence += f"and has been high since step {span[0]}."
    oldest = int(min(run.rollout.max_staleness, max(_latest(staleness).values, default=0)))
    probe = max(_latest(Series.of(metrics, "logprob_gap")).values, default=0)
    if oldest > 0 and "logprob_gap" not in grown:
        evidence += f" Staleness is up to {oldest}."
        setting = f"rollout.max_staleness={oldest // 2}"
        reason = "fresher samples are closer to the trainer, though steps may take longer. Or lower trainer.lr."
    elif run.trainer.routing_replay is False and run.server.backend == "builtin":
        setting, reason = "trainer.routing_replay=true", "the trainer would use the experts that sampled each token."
    elif run.dtype == "bfloat16" or (run.dtype == "auto" and probe > _FLOAT32_GAP):
        setting, reason = "dtype=float32", "they differ at the same weights, which points to rounding in bfloat16."
    else:
        setting, reason = _half_the_rate(run), "neither staleness nor rounding explains it, so training may diverge."
    title = "The gap between sampler and trainer is growing"
    return Finding("gap", title, evidence, setting, reason, [*grown, "staleness/mean"], span)


def _grown(metrics: list[Line], name: str, after: int) -> tuple[float, float, tuple[int, int]] | None:
    """A gap's early and late size, and the steps in which it has been large, if it has grown."""
    gap = Series.of(metrics, name).after(after)
    if (ends := medians_at_ends(gap.values)) and ends[1] > (level := max(_NOTABLE_GAP, _GAP_GROWTH * ends[0])):
        return *ends, gap.since_above(level).span
    return None


def _falling_evaluations(run: RunConfig, metrics: list[Line], eval_rows: Mapping[str, int]) -> Iterator[Finding]:
    for name, source in run.eval_sources.items() if run.trainer.needs_reward else ():
        prefix = f"eval/{name}" if source.is_named else "eval"
        rows = eval_rows.get(name) or run.eval.limit or _ASSUMED_ROWS
        if not (fall := _fall(evaluations := Series.of(metrics, f"{prefix}/reward"), rows)):
            continue
        (peak, late, peak_step), last_step = fall, evaluations.steps[-1]
        trained = own if Series.of(metrics, own := f"sources/{name}/reward").steps else "reward"
        rewards = Series.of([line for line in metrics if line["step"] <= last_step], trained)
        since_peak, overall = Rise.of(rewards.after(peak_step).values), Rise.of(rewards.values)
        has_fallen_too = since_peak and since_peak.late < since_peak.early - 2 * since_peak.error
        rise = next((each for each in (since_peak, overall) if each and each.exceeds(2)), None)
        if not rise or has_fallen_too:
            continue
        evidence = f"{prefix}/reward fell from {peak:.3g} near step {peak_step} to {late:.3g}, while the training "
        evidence += f"reward rose from {rise.early:.3g} to {rise.late:.3g}"
        evidence += "." if rise is since_peak else " over the whole run."
        if failed := sum(Series.of(metrics, f"{prefix}/failed").last(1).values):
            evidence += f" Failed episodes in the last evaluation, which count as misses: {failed:.0f}."
        setting = f"trainer.kl_coef={max(0.02, 2 * run.trainer.kl_coef):.3g}"
        reason = "it keeps the model nearer its start. Read the best-rewarded answers too: they may exploit the reward."
        if not run.checkpoint.best:
            reason += f" checkpoint.best={prefix}/reward keeps the best weights."
        title = "Training reward rises while evaluation falls" + (f" (set {name})" if source.is_named else "")
        yield Finding(
            "overfit", title, evidence, setting, reason, [f"{prefix}/reward", trained], (peak_step, last_step)
        )


def _fall(evaluations: Series, rows: int) -> tuple[float, float, int] | None:
    """The best reward, the latest one, and the best one's step, if they differ by more than noise explains.

    Where there are many evaluations, each of the two is a mean of several.
    """
    if len(values := evaluations.values) < 2:
        return None
    count = max(1, min(10, len(values) // 5))
    means = [statistics.fmean(values[start : start + count]) for start in range(len(values) - 2 * count + 1)]
    peak, late = max(means), statistics.fmean(values[-count:])
    # Rewards vary most if each is at one end of their range, as when answers are right or wrong.
    low, high = min(0.0, *values), max(1.0, *values)
    share = min(0.9, max(0.1, ((peak + late) / 2 - low) / (high - low)))
    noise = (high - low) * math.sqrt(share * (1 - share) / rows)
    if len(values) >= 8:  # each evaluation asks the same rows, so the curve may show less noise than that
        noise = max(0.85 * noise, scatter(values))
    if peak - late > max(0.02 * (high - low), _EVAL_ERRORS * noise * math.sqrt(2 / count)):
        return peak, late, evaluations.steps[means.index(peak) + count // 2]
    return None


def _parts(run: RunConfig) -> list[_TrainingData]:
    """Each named source by itself, since the others would hide its problems in the overall metrics."""
    sources = run.train_sources
    return [_TrainingData(name if len(sources) > 1 else "", name, source.run) for name, source in sources.items()]


def _sampling_key(run: RunConfig, part: _TrainingData, name: str) -> str:
    """The key from which this part takes a sampling setting: its source's own, if that has one."""
    if isinstance(run.data.train, dict) and name in run.data.train[part.source].sampling:
        return f"data.train.{part.source}.sampling.{name}"
    return f"sampling.{name}"


def _groups_per_step(run: RunConfig, part: _TrainingData, metrics: list[Line]) -> float:
    prompts = _latest(Series.of(metrics, part.metric("prompts"))) if part.name else None
    return prompts.mean if prompts and prompts.steps else run.trainer.batch_size


def _latest(series: Series) -> Series:
    return series.last(min(_MOST_STEPS, max(_LEAST_STEPS, len(series.steps) // 4)))


def _stays_above(shares: Series, level: float, surely_above: float, trials_per_step: float) -> Series | None:
    """The steps since a share rose over `level`, if it is there in the latest steps, and surely over `surely_above`."""
    latest = _latest(shares)
    if len(latest.steps) < _LEAST_STEPS or latest.mean < level:
        return None
    if lower_bound(latest.mean, trials_per_step * len(latest.steps)) <= surely_above:
        return None
    return shares.since_above(level)


def _half_the_rate(run: RunConfig) -> str:
    return f"trainer.lr={run.trainer.lr / 2:.3g}" if run.trainer.lr else ""


def _at(first: int, last: int) -> str:
    return f"at step {first}" if first == last else f"from step {first} to {last}"
