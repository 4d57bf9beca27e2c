"""A rollout worker: it runs and scores a prompt's group, and keeps the tokens until they are trained."""

import asyncio
import weakref
from collections.abc import Collection

from realsys import AsyncWorker, command
from realsys.clients.builtin import BuiltinServer
from realsys.clients.connection import Connections
from realsys.clients.generation import Router
from realsys.clients.named_models import NamedModelClients
from realsys.clients.server import ServerClient
from realsys.config import Job
from realsys.dispatch.prefix_affinity import prefix_hashes
from realsys.errors import ConfigError
from realsys.models.host_files import check_data, with_model
from realsys.peer_calls import register_with_manager
from realsys.protocol import (
    ALWAYS,
    MANAGER,
    DataSurvey,
    EvalAnswer,
    PlainEpisode,
    Report,
    RolloutActivity,
    RunFailed,
    ServerRoute,
)
from realsys.rollout.episode import Episode, distinct_images, to_plain
from realsys.rollout.group import Group
from realsys.rollout.outages import Outage
from realsys.rollout.runner import Runner


class RolloutWorker(AsyncWorker):
    _started = False

    async def configure(self, job: Job) -> None:
        self.settings = job.run
        process = self.worker_process
        check_data(job)
        folder = with_model(job, weights=False).model_folder
        named = NamedModelClients(job.run, self._find_model, process.secret.http_token)
        self.runner = Runner(job.run, folder, process.host, job.weights_folder, job.function_rows, named)
        for key, task in self.runner.tasks.items():
            if task.dataset.digest != job.digests[f"data.{key}"]:
                raise ConfigError(f"{task.dataset.path} has changed since the run started")
        self._keys = {name: source.key for name, source in job.run.train_sources.items()}
        self.groups: dict[str, asyncio.Task[Group]] = {}
        self._servers = weakref.WeakValueDictionary[tuple[str, int], ServerClient]()
        self._surveys: dict[int, dict[str, DataSurvey]] = {}  # by the servers' context
        self._connections = Connections(process.secret.http_token)
        self._started = True
        await self.runner.start()
        register_with_manager(self, "add_rollout_worker")

    @command
    async def run(
        self,
        lease: str,
        source: str,
        epoch: int,
        row: int,
        attempt: int,
        server: ServerRoute | None,
        good_row: int | None,
    ) -> Report:
        """Generate and score a lease's group. Its tokens stay here until `drop_many`."""
        route, any_server = self._router(lease, self._server(**server) if server else None), self._router(None, None)
        if good_row is not None:
            self.runner.set_good_row(self._keys[source], good_row, any_server)
        work = self.runner.train_group(self._keys[source], row, route, f"{epoch}/{attempt}", lease, attempt, any_server)
        self.groups[lease] = asyncio.create_task(work)
        try:
            group = await self.groups[lease]
        except Outage as outage:
            return Report(outcome="outage", oldest=None, failed_episodes=0, error=str(outage))
        report: Report = {**group.report(), "tokens": group.tokens(self.settings.trainer), "times": group.times}
        if self.settings.data.sampler:
            report["rewards"] = [x.reward for x in group.results if isinstance(x, Episode) and x.reward is not None]
        return report

    @command
    async def episodes(self, lease: str, extras: Collection[str] = ()) -> list[PlainEpisode] | None:
        """A finished group's episodes, for the trainer. None if this worker does not have the lease."""
        if not (task := self.groups.get(lease)):
            return None
        images = distinct_images(episodes := task.result().episodes)
        return [to_plain(episode, images, extras) for episode in episodes]

    @command
    async def image(self, lease: str, number: int) -> str | None:
        """An image that `episodes` refers to. None if this worker does not have the lease."""
        task = self.groups.get(lease)
        return distinct_images(task.result().episodes)[number] if task else None

    @command
    async def routing(self, lease: str, episode: int, sample: int) -> list[bytes] | None:
        """One sample's routing: that of a whole group can be too large for one message."""
        task = self.groups.get(lease)
        return task.result().episodes[episode].samples[sample].routing if task else None

    @command
    async def drop_many(self, leases: list[str]) -> None:
        for lease in self.groups.keys() & leases:
            self.groups.pop(lease).cancel()

    @command
    async def reset(self) -> None:
        """Drop every group, since the manager has restarted or rolled back."""
        while self.groups:
            self.groups.popitem()[1].cancel()

    @command
    async def survey(self, context: int) -> dict[str, DataSurvey]:
        """Each source's size, and its rows whose prompts are too long."""
        if context not in self._surveys:  # a restarted master asks again
            self._surveys[context] = {key: await self.runner.survey(key, context) for key in self.runner.tasks}
        return self._surveys[context]

    @command
    async def evaluate(self, source: str, row: int) -> list[EvalAnswer]:
        try:
            return await self.runner.answers(source, row, self._router(None, None))
        except Outage as outage:
            raise RunFailed(str(outage)) from None

    @command
    async def doing(self) -> RolloutActivity:
        return self.runner.doing()

    @command
    async def dump_reward_stacks(self) -> None:
        self.runner.dump_reward_stacks()

    async def teardown(self) -> None:
        if self._started:
            await self.runner.close()
            await self._connections.close()

    async def _find_model(self, name: str, index: int) -> str:
        """The URL of a named model's server. If that has died, this waits for its replacement."""
        return await self.peers.arequest(f"{name}/{index}", "url", None, None, ALWAYS)

    def _server(self, url: str, context: int, room: int) -> ServerClient:
        """All groups share one client for each server, and so its limit of `room` requests in flight."""
        if not (server := self._servers.get((url, context))):
            timeout, silence = self.settings.rollout.timeout, self.settings.watchdog.heartbeat_timeout
            server = self._servers[url, context] = BuiltinServer(url, self._connections, timeout, context, silence)
        server.slots.resize(room)
        return server

    def _router(self, lease: str | None, server: ServerClient | None) -> Router:
        """All requests of a group go to one server, which has cached their prefix, until that one fails.

        The manager chose `server` without knowing the prompt. So a group whose first prompt is long asks again, in case
        another server has cached its prefix.
        """
        lock, first = asyncio.Lock(), True
        by_prefix = self.settings.rollout.routing == "least_load"

        async def route(prompt: list[int], failed: ServerClient | None) -> ServerClient:
            nonlocal server, first
            async with lock:
                prefixes = prefix_hashes(prompt) if by_prefix and (first or server is failed) else []
                if server is None or server is failed or prefixes:
                    args = {"lease": lease, "avoid": failed and failed.url, "prefixes": prefixes}
                    found: ServerRoute = await self.peers.arequest(MANAGER, "route", args, None, ALWAYS)
                    server = self._server(**found)
                first = False
                return server

        return route
