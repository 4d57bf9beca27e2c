"""The checks of named models that are made before a worker starts."""

import contextlib
import json
import os
from collections.abc import Coroutine, Iterator
from pathlib import Path
from typing import Any

from realsys.background import Background
from realsys.clients.address import server_url
from realsys.clients.connection import Refused
from realsys.clients.messages import inline
from realsys.clients.named_models import NamedModelClient
from realsys.clients.replicas import Replicas
from realsys.config import RunConfig
from realsys.errors import ConfigError
from realsys.memory.named_models import check_teacher_context, longest_sequence, named_shape
from realsys.memory.workload import run_workload
from realsys.models.named import ModelCallFailed, check_model_name
from realsys.models.outline import outline
from realsys.models.score_head import has_score_head
from realsys.models.source import find_model, key_heads, model_digest, weight_files, why_no_images
from realsys.models.tokenizer import load_tokenizer
from realsys.runs.given_adapter import check_weights
from realsys.terminal import say

_URL_SECONDS = 60.0
_PROBE_WORDS = 256  # of the vocabulary, for the text that a teacher at a `url` must tokenise as the policy does
_PROBE_IMAGES = ((96, 64), (700, 1000))


def check_model_names(run: RunConfig) -> None:
    if run.trainer.distill:
        with _about("trainer.distill.teacher"):
            check_model_name(run.trainer.distill.teacher, run.models)
    for name in reward_model_names(run):
        with _about("reward_model"):
            check_model_name(name, run.models)


def check_named_models(
    run: RunConfig, policy: str, prompt_tokens: int, has_images: bool, dry_run: bool
) -> dict[str, str]:
    """Returns the folder of each model that the run serves. `policy` is the folder of the model that is trained."""
    teacher = run.trainer.distill and run.trainer.distill.teacher
    folders, context = {}, None
    limit: int | None
    for name, settings in run.models.items():
        with _about(f"models.{name}"):
            if settings.path:
                folders[name] = find_model(settings.path, not dry_run or os.path.isabs(settings.path))
                limit = _check_folder(run, name, folders[name], dry_run)
                if name == teacher:
                    _check_teacher(folders[name], policy, has_images)
            else:
                limit = _run_beside(_check_server(run, name, policy if name == teacher else None, has_images))
        context = limit if name == teacher else context
    if context:
        work = run_workload(run, outline(policy), "float32", prompt_tokens)
        check_teacher_context(run, context, longest_sequence(work))
    for name in reward_model_names(run):
        if name not in folders or not has_score_head(folders[name]):
            raise ConfigError(f"reward_model: models.{name} should be the `path` of a model with a score head")
    return folders


def named_digests(folders: dict[str, str]) -> dict[str, str]:
    return {f"models.{name}": model_digest(each) for name, each in folders.items() if weight_files(Path(each))}


def reward_model_names(run: RunConfig) -> list[str]:
    """The names that the built-in reward is given. Loading it reports a missing one."""
    rewards = (each for source in run.sources for each in source.run.reward if each.path == "reward_model")
    return [str(each.args["model"]) for each in rewards if each.args and "model" in each.args]


@contextlib.contextmanager
def _about(key: str) -> Iterator[None]:
    """The errors of loading speak of `model`, which is the policy's key."""
    try:
        yield
    except (ConfigError, ModelCallFailed, Refused) as error:
        text = str(error).removeprefix("model: ").replace("REALSYS_API_KEY", f"{key}.api_key")
        raise ConfigError(text if text.startswith(key) else f"{key}: {text}") from None


def _check_folder(run: RunConfig, name: str, folder: str, dry_run: bool) -> int:
    """Returns the model's context."""
    for warning in check_weights(folder):
        say(f"# {warning}" if dry_run else warning)
    settings, (shape, score_head) = run.models[name], named_shape(run, name, folder)
    if score_head and (settings.tensor_parallel > 1 or settings.kv_cache_tokens):
        raise ConfigError("tensor_parallel and kv_cache_tokens don't apply to a model with a score head")
    if settings.tensor_parallel > 1:
        heads = key_heads(folder)
        if heads % settings.tensor_parallel or shape.mixers.layers:
            raise ConfigError(f"tensor_parallel must divide the {heads} key heads, of a model without recurrent layers")
    return min(shape.context, settings.kv_cache_tokens or shape.context)


def _check_teacher(folder: str, policy: str, has_images: bool) -> None:
    if has_score_head(folder):
        raise ConfigError(f"{folder} has a score head, and a teacher must predict tokens")
    ours, theirs = _vocabulary(policy), _vocabulary(folder)
    if differing := sorted(token for token in ours if ours[token] != theirs.get(token)):
        first = differing[0]
        found = repr(theirs[first]) if first in theirs else "missing"
        raise ConfigError(
            f"a teacher must have the trained model's tokenizer, and {folder} has another: {len(differing):,} of "
            f"{len(ours):,} ids differ. For example, {first} is {ours[first]!r} in the model's, and {found} in its own"
        )
    if has_images:
        if obstacle := why_no_images(folder):
            raise ConfigError(f"the data has images, which a teacher must see too, and {obstacle}")
        if _image_tokens(folder) != _image_tokens(policy):
            raise ConfigError("its processor makes other tokens of an image than the trained model's does")


def _vocabulary(folder: str) -> dict[int, str]:
    """Each id's token. The library under transformers imports seconds faster, so it is tried first."""
    from tokenizers import Tokenizer

    try:
        words = {index: word for word, index in Tokenizer.from_file(f"{folder}/tokenizer.json").get_vocab().items()}
        added = json.loads(Path(folder, "tokenizer_config.json").read_bytes()).get("added_tokens_decoder", {})
        return words | {int(index): token["content"] for index, token in added.items()}
    except Exception:  # the library raises a plain Exception, also if the file is missing
        return {index: word for word, index in load_tokenizer(folder).get_vocab().items()}


def _image_tokens(folder: str) -> list[list[int]]:
    from PIL import Image

    from realsys.models.vision import ImageReader

    return [each.ids for each in ImageReader(folder).images([inline(Image.new("RGB", x)) for x in _PROBE_IMAGES])]


def _run_beside(check: Coroutine[Any, Any, int | None]) -> int | None:
    """In a loop of its own, since a notebook's thread has one running."""
    with contextlib.closing(Background("check of a server")) as background:
        return background.run(check)


async def _check_server(run: RunConfig, name: str, policy: str | None, has_images: bool) -> int | None:
    """Returns the server's context, if it tells. With `policy`, the server is to teach that model."""
    url = server_url(run.models[name].url or "")
    impatient = run.rollout.model_copy(update={"outage_timeout": 0, "timeout": _URL_SECONDS})
    client = NamedModelClient(run.models[name], Replicas(run.models[name], impatient))
    try:
        card = await client.card()
        if policy:
            await _check_tokenizer_at_url(client, load_tokenizer(policy))
        if policy and has_images and not await client.has_generate_route():
            raise ConfigError("the data has images, and only realsys's and SGLang's servers score ids with images")
        context = card.get("max_model_len")
        return context and context - (card.get("owned_by") != "realsys")  # the others need room for one more token
    except (LookupError, TypeError, AttributeError) as error:
        wanted = "log-probabilities of a prompt, as realsys, vLLM and SGLang do" if policy else "OpenAI's /v1/models"
        raise ConfigError(f"{url} does not give {wanted} ({error!r} in its answer)") from None
    finally:
        await client.replicas.close()


async def _check_tokenizer_at_url(client: NamedModelClient, tokenizer: Any) -> None:
    """The server tokenises texts from all over the vocabulary. Its ids may begin with a start token, and the first
    is not scored, so their ends are compared."""
    added = tokenizer.added_tokens_decoder
    ordinary = [token for token in range(len(tokenizer)) if token not in added]
    tokens = ordinary[:: max(1, len(ordinary) // _PROBE_WORDS)] + sorted({*tokenizer.all_special_ids[:8]})
    for first in range(0, len(tokens), 16):  # in short pieces, which fit any context
        text = "a " + tokenizer.decode(tokens[first : first + 16])
        ours = tokenizer.encode(text, add_special_tokens=False)[1:]
        theirs = [token for token, _ in await client.scored_tokens(text)]
        if ours and theirs[-len(ours) :] != ours:
            raise ConfigError(
                f"a teacher must have the trained model's tokenizer, and its server has another: {text!r:.60} has "
                f"the ids {ours[:8]} after the first in the model's, and {theirs[:8]} in its own"
            )
