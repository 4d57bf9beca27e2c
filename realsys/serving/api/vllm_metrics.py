"""The few of vLLM's Prometheus metrics from which TRL's asynchronous trainer decides how many requests to send."""

from aiohttp import web

from realsys.serving.api.frontend import Frontend
from realsys.serving.api.http import Handler


def routes(frontend: Frontend) -> dict[str, Handler]:
    engine = frontend.engine

    def read() -> str:
        values = {
            "num_requests_running": len(engine.running),
            "num_requests_waiting": len(engine.waiting),
            "kv_cache_usage_perc": engine.cache_usage,
            "num_preemptions_total": engine.preempted,
            "generation_tokens_total": engine.generated,
        }
        lines = [f'vllm:{name}{{engine="0"}} {value}' for name, value in values.items()]
        lines.append(f'vllm:cache_config_info{{engine="0",kv_cache_size_tokens="{engine.cache_tokens}"}} 1')
        return "\n".join(lines) + "\n"

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(text=await frontend.between_steps(read))

    return {"GET /metrics": metrics}
