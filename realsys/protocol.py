"""The messages and errors of a run's five workers.

Messages are plain dicts on the wire. An error arrives as a RemoteError: `is_error` tells which class it had.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from realsys.errors import RealsysError

MANAGER, MASTER, TRAINER = "gserver_manager/0", "master_worker/0", "model_worker/0"
ALWAYS = 1 << 30  # as `retries`: the call follows its worker through every restart


# Errors


class OutOfStep(RealsysError):
    """The worker was restarted or rolled back since the master last synchronised with it. The master then resyncs."""


class RunFailed(RealsysError):
    """The run can't go on, and no restart would help."""


class RunStopped(RealsysError):
    """The run was told to stop before its end, and can be resumed."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"stopped by {cause}")


class WeightsRefused(RealsysError):
    """The weights that arrived are not the version that the trainer published. The server keeps its old version."""


class VersionReplaced(WeightsRefused):
    """The trainer has overwritten this version with a later one, so a retry can't succeed."""


class ProbeMismatch(RealsysError):
    """Server and trainer compute different log-probabilities from the same weights."""


# Rollouts: between the rollout workers and the others


class ServerRoute(TypedDict):
    """The generation server that a rollout worker should send a group's requests to."""

    url: str
    context: int  # the server's context length
    room: int  # how many requests each rollout worker may have in flight there


class GroupTimes(NamedTuple):
    """When a group began, as a Unix time, and its seconds in each phase. On the wire this is a list."""

    began: float = 0.0
    generation: float = 0.0
    workflow: float = 0.0  # in the environment, tools and the workflow's own code
    reward: float = 0.0
    reward_queue: float = 0.0  # the part of `reward` that was spent waiting for a free process
    filter: float = 0.0


class Report(TypedDict):
    """A rollout worker's result for one lease. The tokens stay on the worker until the trainer fetches them."""

    outcome: Literal["finished", "rejected", "failed", "outage"]  # an outage: a service has been down for too long
    oldest: int | None  # the version of the group's oldest token
    failed_episodes: int
    error: str | None
    tokens: NotRequired[int]  # how many the trainer will process; it balances its ranks by this
    times: NotRequired[Sequence[float]]  # a `GroupTimes`
    rewards: NotRequired[list[float]]  # only for a user's sampler


class ShapedSpan(TypedDict):
    """Consecutive tokens of a sample that one request sampled."""

    start: int  # in the sample's output
    length: int
    earlier: list[int]  # the tokens that the request had sampled before this span
    sampling: dict[str, Any]  # the request's settings, except those at their defaults
    # For each token, the ids that top-k, top-p and min-p kept, or None where they were too many to list.
    # Empty with an external server, which lists none and gives log-probabilities from before truncation.
    masks: list[list[int] | None]


class PlainSample(TypedDict):
    """The fields of a `Sample`."""

    prompt_ids: list[int]
    output_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    versions: list[int]
    stop_reason: str
    text: str
    images: list[int]  # numbers for the rollout worker's `image`, since a group's images may not fit in one message
    per_token: dict[str, list[float]]
    shaping: list[ShapedSpan]
    routing: list[bytes]


class PlainEpisode(TypedDict):
    """The parts of an `Episode` that the trainer fetches from a rollout worker."""

    samples: list[PlainSample]
    reward: float | None
    metrics: dict[str, float]
    # Only if a user's advantage or loss names them. As JSON, since a row may hold numbers that msgpack can't.
    row_json: NotRequired[str]
    messages_json: NotRequired[str]


class EvalAnswer(TypedDict):
    """An evaluation's episode. With an `error` it is a miss. With neither error nor reward, the metrics skip it."""

    row: int
    source: NotRequired[str]  # the evaluation set's name, if the sets have names
    prompt: str | list[dict[str, Any]] | None  # text or chat messages; None if the row never ran
    reward: float | None
    error: NotRequired[str]
    columns: NotRequired[dict[str, Any]]  # the row's other small values, such as the expected answer
    # Only with a reward:
    text: NotRequired[str]  # this and `stop_reason` are the last sample's
    stop_reason: NotRequired[str]
    metrics: NotRequired[dict[str, float]]
    tokens: NotRequired[int]  # those with a loss
    messages: NotRequired[list[dict[str, Any]]]  # those after the prompt, if the workflow gave any
    image_digests: NotRequired[list[str]]  # of the prompt's images; a later message has its own
    thumbnails: NotRequired[dict[str, str]]  # by digest, those that the row's earlier answers lack


class SurveyTarget(TypedDict):
    """The rollout worker that the master should ask to survey the data."""

    peer: Sequence[str]  # the fields of a Peer
    context: int  # the shortest context length among the servers


class DataSurvey(TypedDict):
    """What a rollout worker found in one dataset."""

    rows: int
    skipped: list[int]  # the rows whose prompts are over `limit` tokens
    limit: int


# Training: from the manager, through the master, to the trainer and back


class OrderState(TypedDict):
    """Where the drawing of training rows stands. Each mapping is by the source's name."""

    seeds: dict[str, int | None]
    cursors: dict[str, int]
    shares: dict[str, float]
    drawn: dict[str, int]  # since the shares last changed
    # Only with a user's sampler:
    sampler: NotRequired[str]  # its state, as JSON
    sampler_class: NotRequired[str]
    first_cursors: NotRequired[dict[str, int]]  # when it took over
    times: NotRequired[dict[str, list[list[int]]]]  # each row that it has drawn, and how often


class LedgerSnapshot(TypedDict):
    """A ledger to resume from. Prompts that were leased or finished, but not trained, count as waiting."""

    cursor: int  # the next position
    waiting: list[list[Any]]  # position, its attempts so far, epoch, row and source
    counts: dict[str, int]
    order: OrderState
    suspects: NotRequired[list[list[int]]]  # position, and the fields of its Suspect
    unobserved: NotRequired[list[list[Any]]]  # epoch, row, source and rewards of the batch, for a user's sampler


def journal_entry(epoch: int, row: int, source: str) -> list[Any]:
    """A prompt as `ledger.jsonl` lists it. Data that is given as one path needs no name."""
    return [epoch, row] if source == "train" else [epoch, row, source]


class BatchGroup(TypedDict):
    """A finished lease."""

    id: str
    worker: Sequence[str]  # the fields of the Peer that has its samples
    source: str  # the name of a training source
    epoch: int
    row: int  # in that source
    tokens: int  # this and `times` are from its Report
    times: Sequence[float] | None


ThreadCounts = list[list[int]]  # each number of CPU threads that a step had in turn, and for how many claims of cores


class GroupFailure(TypedDict):
    """The failed episodes of one attempt at a training row."""

    source: str
    epoch: int
    row: int
    episodes: int  # how many failed
    error: str  # of the last one


class Batch(TypedDict):
    """The groups that one step trains on, and where to fetch their samples."""

    step: int
    groups: list[BatchGroup]  # empty once the run is complete
    ledger: LedgerSnapshot  # as it will be once the step is made
    # Since the previous batch:
    closed: dict[str, list[list[Any]]]  # the `journal_entry` of each prompt that was "rejected", or given up: "failed"
    failed_episodes: int
    failures: NotRequired[list[GroupFailure]]  # the first of them, if there are any
    # The trainer adds these before it saves the batch, and takes them as they are from a replay:
    last_step: NotRequired[int]  # at which the learning-rate schedule ends
    threads: NotRequired[ThreadCounts]


class StepRecord(TypedDict):
    """What the run's history keeps of a step. Checkpoints store the last two."""

    step: int
    metrics: dict[str, Any]
    prompts: dict[str, list[list[Any]]] | None  # the `journal_entry` of those "trained", "rejected" and "failed"
    skipped_steps: NotRequired[int]  # steps in a row, up to this one, whose gradients were never finite


class TrainReply(TypedDict, total=False):
    """The trainer's answer to a batch. It has exactly one of these keys."""

    result: StepRecord
    missing: list[str]  # the leases whose samples could not be fetched; no step was made


class TrainerPosition(TypedDict):
    """Where the run stands, as the trainer tells a master that attaches to it."""

    attachment: str  # for the master's further calls; a restarted trainer answers an old one with OutOfStep
    step: int
    ledger: LedgerSnapshot | None
    recent: list[StepRecord]
    rollback: int
    versions: list[int]  # those that are still published


# Weight updates: from the trainer, through the master and the manager, to the generation servers


class Shard(TypedDict):
    """Where a server can fetch one rank's rows of the weights, and how it checks them."""

    source: str  # the endpoint of that rank's publisher
    path: str  # where its file is, or would be, on that rank's host
    checksum: NotRequired[str]  # of that file, once it is written
    device_checksum: NotRequired[str]  # of its copy on that rank's GPU, if there is one


class Version(TypedDict):
    """A version of the weights."""

    number: int
    rollback: int  # how often the run has rolled back; version numbers are reused after a rollback
    shards: list[Shard]  # by rank
    # The endpoints of the servers through which to fetch it, nearest first. Absent if no server will ask this one.
    relays: NotRequired[list[str]]
    # A short fixed sequence, and the trainer's log-probability of each token after the first.
    probe_ids: list[int]
    probe_logprobs: list[float]


class Invitation(TypedDict):
    """How vLLM's or SGLang's ranks join a trainer rank's group, in which that is rank 0."""

    size: int
    backend: str
    unique_id: NotRequired[bytes]  # NCCL's
    store: NotRequired[tuple[str, int, str]]  # or else a TCPStore's host and port, and the group's name


class Announcement(TypedDict):
    """The tensors of one broadcast, which lie end to end."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]


class BroadcastOffer(TypedDict):
    invitation: Invitation
    announcements: list[Announcement]  # the same for every version


# Between the controller and the workers


class Orders(TypedDict):
    """What the user has asked for with `realsys pause`, `resume` and `scale`."""

    number: int  # grows with each change, so that the manager can ignore orders that arrive late
    paused: bool
    counts: dict[str, int]  # by worker type, how many workers are to stay


class SurveyNews(TypedDict):
    kind: Literal["survey"]
    data: dict[str, DataSurvey]  # by `DataSource.key`


class PositionNews(TypedDict):
    """The run starts, resumes or has rolled back, with `step` as its last step."""

    kind: Literal["position"]
    step: int


class StepNews(TypedDict):
    kind: Literal["step"]
    metrics: dict[str, Any]  # the step's line of `metrics.jsonl`


class EvaluationNews(TypedDict):
    kind: Literal["evaluation"]
    step: int
    metrics: dict[str, float]
    summary: list[str]  # a line for each evaluation set


class FinishedNews(TypedDict):
    kind: Literal["finished"]
    step: int


class FailedNews(TypedDict):
    kind: Literal["failed"]
    reason: str


# An event that the master reports to the controller, which shows it and passes it to the trackers.
News = SurveyNews | PositionNews | StepNews | EvaluationNews | FinishedNews | FailedNews


class NewsReply(TypedDict):
    news: News
    spans: list[dict[str, Any]]  # lines for `timeline.jsonl`, since the previous news


# The answers to `doing`, for `realsys status` and the watchdog. A run is not stalled while some `progress` grows.


class MasterWait(TypedDict):
    what: str  # "batch", "train", "publish", "update", "evaluation", "checkpoint", or in words whom it waits for
    step: int | None
    seconds: float


class MasterActivity(TypedDict):
    waits: list[MasterWait]
    trained: int  # the last step


class TrainerActivity(TypedDict):
    progress: int  # passes of micro-batches


class RunningGroup(TypedDict):
    lease: str | None  # None in an evaluation
    row: int
    phase: Literal["generation", "reward"]
    seconds: float  # in this phase


class RolloutActivity(TypedDict):
    progress: int
    groups: list[RunningGroup]
    outage: float | None  # the seconds for which a service has been down


class ServerInfo(TypedDict):
    """A generation server's state. The counts are of sequences, except `generated`, which is of tokens."""

    context: int | None
    version: int | str | None  # None while it does not serve
    running: int
    waiting: int
    generated: int
    preempted: NotRequired[int]  # this and `asleep` are known only of the built-in engine
    asleep: NotRequired[bool]
    url: NotRequired[str]  # in the answer to `info`


class ServerActivity(ServerInfo):
    progress: int


class RunningLease(TypedDict):
    id: str
    row: int
    worker: str
    server: str | None


# Empty until the master opens the run.
ManagerActivity = TypedDict(
    "ManagerActivity",
    {
        "progress": int,  # leases that have been handed in
        "paused": bool,
        "needs": int,  # groups that the next batch still lacks
        "servers": int | None,  # that hold a version; None in a run without any
        "loading_servers": list[str],  # the servers that are loading a version
        "rollout workers": int,
        "running": list[RunningLease],  # those that are due soonest
    },
    total=False,
)
