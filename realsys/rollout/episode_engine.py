"""The engine that a workflow gets in a run: it seeds and checks each request, and records how tokens were sampled."""

import dataclasses
import hashlib
import time

from realsys.clients.generation import Router, generate
from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.config import RunConfig, Sampling, output_only_settings
from realsys.errors import ConfigError
from realsys.rollout.deadline import clock_stopped
from realsys.rollout.episode import Sample, WorkflowContext, WorkflowEngine
from realsys.rollout.routing import RoutingLog
from realsys.rollout.shaping import shaped_spans

# A workflow may change the settings that say where an answer ends, and which form it has.
_FREE = {"max_new_tokens", "min_new_tokens", "stop", "stop_token_ids", "ignore_eos", "regex", "json_schema"}
_FIXED_BY_THE_RUN = [name for name in Sampling.model_fields if name not in _FREE]


class EpisodeEngine(WorkflowEngine):
    """The engine of one episode in a run. Its seeds derive from `key`, so the samples don't depend on timing.

    With `routed`, its samples get the experts that the server chose.
    """

    def __init__(
        self,
        run: RunConfig,
        workflow_context: WorkflowContext,
        route: Router,
        gconfig: Sampling,
        key: str,
        routed: bool = False,
    ) -> None:
        super().__init__(gconfig.model_copy(deep=True), workflow_context)
        self._run, self._route, self._sampling, self._key = run, route, gconfig, key
        self._turns = 0
        self._routing = RoutingLog() if routed else None
        self.generation_seconds = 0.0
        self._answers: list[tuple[Sampling, LLMResponse]] = []  # copies, since a workflow may edit the originals

    async def agenerate(self, request: LLMRequest) -> LLMResponse:
        self._check(request.gconfig)
        self._turns += 1
        seed = int.from_bytes(hashlib.blake2b(f"{self._key}/{self._turns}".encode(), digest_size=7).digest())
        request = request if request.seed is not None else dataclasses.replace(request, seed=seed)
        images = request.image_data or []
        inherited = self._routing.inherited(request.input_ids, images) if self._routing else []
        request = dataclasses.replace(
            request,
            return_sampling_mask=request.gconfig.truncates,
            routing_from=len(inherited) if self._routing else None,
        )
        asked = time.monotonic()
        with clock_stopped():
            response = await generate(request, self._route, self._run.rollout.timeout, "rollout.timeout")
        self.generation_seconds += time.monotonic() - asked
        if self._routing:
            self._routing.add(request.input_ids + response.output_tokens, images[:], inherited + response.routing)
        tokens, logprobs, mask = response.output_tokens[:], response.output_logprobs[:], response.sampling_mask[:]
        self._answers.append((request.gconfig.model_copy(), LLMResponse([], tokens, logprobs, sampling_mask=mask)))
        return response

    def _annotate(self, sample: Sample) -> None:
        sample.shaping = list(shaped_spans(sample.output_ids, sample.logprobs, sample.loss_mask, self._answers))
        if self._routing:
            sample.routing = self._routing.of_sample([*sample.prompt_ids, *sample.output_ids], list(sample.images))

    def _check(self, asked: Sampling) -> None:
        """Refuse other sampling settings than the run's, since the loss assumes the run's distribution."""
        for name in _FIXED_BY_THE_RUN:
            if getattr(asked, name) != getattr(self._sampling, name):
                raise ConfigError(
                    f"a request has {name}={getattr(asked, name)}, where the run has {getattr(self._sampling, name)}. "
                    "Only the run's config decides how to sample: start from engine.gconfig"
                )
        if self._run.server.backend != "builtin" and (names := output_only_settings(asked)):
            raise ConfigError(
                f"{names[0]} needs the built-in server: {self._run.server.backend} would lose it at an update"
            )
