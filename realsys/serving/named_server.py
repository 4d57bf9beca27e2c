"""A named model behind HTTP. It has no route that changes its weights."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from realsys.config.named_models import NamedModelConfig
from realsys.config.plan import NamedModelPlan
from realsys.errors import naming
from realsys.models.cpu.cores import Cores
from realsys.models.loading import choose_device, choose_dtype
from realsys.models.score_head import has_score_head, load_score_model
from realsys.models.tokenizer import load_tokenizer
from realsys.protocol import ServerActivity
from realsys.serving.api import chat, openai, sglang
from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import HttpServer
from realsys.serving.engine.opening import open_engine
from realsys.serving.score_server import ScoreServer


class NamedServer:
    """One thread calls `poll`, and `wake` wakes that thread. `cores` has the folder and the slot of `Cores`."""

    _inner: Frontend | ScoreServer

    def __init__(
        self,
        name: str,
        folder: str,
        settings: NamedModelConfig,
        plan: NamedModelPlan,
        http: HttpServer,
        wake: Callable[[], None],
        owned: ExitStack,
        cores: tuple[str | None, int] = (None, 0),
    ) -> None:
        device: torch.device = choose_device(0)
        shared_cores = Cores(device, *cores)
        owned.callback(shared_cores.release)
        with naming(f"models.{name}", folder):
            tokenizer = load_tokenizer(folder)
            if has_score_head(folder):
                model = load_score_model(folder, choose_dtype(plan.dtype, device)).to(device)
                self._inner = ScoreServer(model, tokenizer, plan.context, settings.max_running, shared_cores, wake)
                routes = self._inner.routes(name)
            else:
                options = settings.model_dump(include={"tensor_parallel", "max_running"})
                options |= plan.model_dump(include={"kv_cache_tokens", "recurrent_states"})
                engine, _ = open_engine(folder, plan.dtype, owned, max_context=plan.context, **options)
                engine.cores = shared_cores
                self._inner = frontend = Frontend(engine, tokenizer, http, wake, name)
                routes = sglang.routes(frontend) | openai.routes(frontend) | chat.routes(frontend)
        http.start(routes)

    def poll(self) -> bool:
        """Do one step. Returns whether there is more to do."""
        return self._inner.poll()

    def activity(self) -> ServerActivity:
        source = self._inner if isinstance(self._inner, ScoreServer) else self._inner.engine
        running, generated = (0, 0) if isinstance(source, ScoreServer) else (len(source.running), source.generated)
        return ServerActivity(
            context=source.context,
            version=None,
            running=running,
            waiting=len(source.waiting),
            generated=generated,
            progress=generated + source.scored,
        )
