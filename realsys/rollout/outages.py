"""Telling a row's failure from an outage of a service that rewards, tools or environments call.

After a failure, rows that have worked before are run again as controls, and their results are discarded. If they still
work, the failed row is at fault. If they don't, the row waits until they do, and is retried with no attempt counted.
"""

import asyncio
import collections
import re
import time
from collections.abc import Awaitable, Callable, Hashable

from realsys.dispatch.failures import retry_pause
from realsys.errors import RealsysError
from realsys.rollout.debugging import is_debugging
from realsys.rollout.group import Group

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.25, 15.0
CONTROLS = 8  # control rows kept for each kind of row
_MAX_KINDS = 256

# The line of a traceback that names the exception, as Python, requests, httpx, aiohttp, urllib and openai word it.
_SERVICE_ERROR = re.compile(
    r"^[\w.]*(Connect|Disconnected|RateLimit|Unavailable|InternalServer|(Read|API)Timeout)\w*(:|$)"
    r"|^[\w.]*(HTTP|Status|Response)\w*Error: .{0,40}\b(429|50[0234])\b",
    re.MULTILINE,
)

Attempt = Callable[[], Awaitable[Group]]


class Outage(RealsysError):
    """A service has been down for longer than the outage timeout."""


def is_service_error(problem: str) -> bool:
    """Whether a traceback says that a service could not be reached, or was overloaded."""
    return bool(_SERVICE_ERROR.search(problem))


class OutageGuard:
    """Rows of one `kind` are likely to use the same services. All failures of a kind share one check."""

    def __init__(self, timeout: float, setting: str, warn: Callable[[str], None]) -> None:
        self._timeout, self._setting, self._warn = timeout, setting, warn
        self._controls: dict[Hashable, list[Attempt]] = {}
        self._successes = collections.Counter[Hashable]()
        self._checks: dict[Hashable, asyncio.Task[bool | Outage]] = {}
        self.down_since: dict[Hashable, float] = {}  # when each current outage began

    async def run(self, kind: Hashable, attempt: Attempt, control: Attempt, attempts: int = 0) -> Group:
        """Run a row that has failed `attempts` times so far, waiting out outages.

        `control` runs a single episode of the same row.
        """
        if attempts:
            await asyncio.sleep(retry_pause(attempts))
        began, repeated = time.monotonic(), False
        while True:
            group = await attempt()
            if group.episodes and not group.problems:
                self.remember(kind, control)
            service = any(map(is_service_error, group.problems))
            # A group that partly succeeded is rerun only once, so that a flaky service can't hold it up for long.
            if not (group.failed or (service and not repeated)) or not await self._wait_out_outage(kind, service):
                return group
            if time.monotonic() - began > 2 * self._timeout:  # the service keeps recovering and failing again
                return group
            repeated = bool(group.episodes)

    def remember(self, kind: Hashable, control: Attempt) -> None:
        """Keep a row that worked as a control.

        Slot n is replaced about every 2**n successes, so rows that work during an outage can't evict every control.
        """
        if kind not in self._controls and len(self._controls) >= _MAX_KINDS:
            return
        self._successes[kind] = count = self._successes[kind] + 1
        if len(controls := self._controls.setdefault(kind, [])) < CONTROLS:
            controls.insert(0, control)
        else:
            trailing_zeros = (count & -count).bit_length() - 1
            controls[min(trailing_zeros, CONTROLS - 1)] = control

    def close(self) -> None:
        for check in self._checks.values():
            check.cancel()

    async def _wait_out_outage(self, kind: Hashable, service: bool) -> bool:
        """Wait for an outage to end. Returns whether there was one."""
        if not self._controls:  # nothing has ever worked, so there is nothing to wait for
            return False
        if is_debugging():  # the controls would stop at the user's breakpoints
            return False
        if kind not in self._controls:
            kind = next(iter(self._controls))
        if (kind, service) not in self._checks or self._checks[kind, service].done():
            self._checks[kind, service] = asyncio.create_task(self._check(kind, service))
        if isinstance(result := await asyncio.shield(self._checks[kind, service]), Outage):
            raise Outage(str(result))
        return result

    async def _check(self, kind: Hashable, service: bool) -> bool | Outage:
        if not (failing := await _failing(list(self._controls[kind]), service)):
            return False
        since, pause, warned = time.monotonic(), FIRST_PAUSE_SECONDS, False
        self.down_since[kind, service] = since
        try:
            while failing:
                problem, waited = list(failing.values())[-1], time.monotonic() - since
                if waited >= self._timeout:
                    return Outage(
                        f"rows that worked before have failed for {waited:.0f} s ({self._setting}). Is a service "
                        "down that a reward, tool or environment calls? No row is given up for it. "
                        f"The last:\n{problem}"
                    )
                if not warned and pause > FIRST_PAUSE_SECONDS:
                    warned = True
                    self._warn(
                        f"rows that worked before now fail, so a service may be down. Waiting up to "
                        f"{self._timeout:g} s for it ({self._setting}): {problem}"
                    )
                await asyncio.sleep(min(pause, self._timeout - waited))
                pause = min(2 * pause, MAX_PAUSE_SECONDS)
                failing = await _failing(list(failing if service else self._controls[kind])[:2], service=False)
        finally:
            del self.down_since[kind, service]
        if warned:
            self._warn(f"the rows work again, after {time.monotonic() - since:.0f} s")
        return True


async def _failing(controls: list[Attempt], service: bool) -> dict[Attempt, str]:
    """Run the controls, and return those that show an outage, with their errors.

    One working control rules out an outage, unless the row's error named a `service`: only some rows may call it.
    """
    if not service and not (await controls[0]()).failed:
        return {}
    groups = await asyncio.gather(*(control() for control in controls))
    failed = {control: group.problems[-1] for control, group in zip(controls, groups, strict=True) if group.failed}
    if len(failed) == len(controls):
        return failed
    return {control: problem for control, problem in failed.items() if service and is_service_error(problem)}
