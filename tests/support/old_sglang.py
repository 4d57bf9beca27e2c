"""Mock SGLang releases: a proxy before our server that behaves as each is known to on the wire."""

import json

import aiohttp
from aiohttp import web

from realsys.serving.api.http import HttpServer, bind

RELEASES = ("0.4.9", "0.5.10", "1.0.1")


class MockSGLang:
    """`script` has finish reasons with which the next requests end at once, without tokens."""

    def __init__(self, release, behind, admin_key=None):
        self.release, self.script, self.asked = release, [], []
        self._behind, self._admin_key, self._label, self._bracketed = behind, admin_key, "default", False
        self.paused, self._lingering = False, 0
        self._http = HttpServer(bind("127.0.0.1", 0, None), None)
        self.url = self._http.url
        self._http.start({"POST /generate": self._generate, "GET POST /{path:.*}": self._control})

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._http.close()

    async def _control(self, request):
        path, body, release = request.path, await request.read(), self.release
        self.asked.append(path)
        absent = {"/begin_weight_update", "/end_weight_update"} if release != "1.0.1" else set()
        absent |= {"/destroy_weights_update_group", "/update_weight_version"} if release == "0.4.9" else set()
        if path in absent or (release == "0.4.9" and path in ("/model_info", "/server_info")):
            return web.json_response({"detail": "Not Found"}, status=404)
        if path == "/v1/models":
            return {"object": "list", "data": [{"id": "m", "owned_by": "sglang", "max_model_len": 128}]}
        self.paused = path == "/pause_generation" or (self.paused and path != "/continue_generation")
        if path == "/health" and self.paused and release != "0.4.9":
            return web.Response(status=503)
        if release == "0.4.9" and path == "/flush_cache":
            assert {"/generate", "/health_generate"} & set(self.asked), "it would never answer"
        if release == "0.4.9" and path == "/pause_generation":  # it does not wait for the requests that it aborts
            self._lingering = 2
        if self._lingering and path == "/flush_cache":
            self._lingering -= 1
            return web.Response(text="Cache not flushed", status=400)
        assert not (self._lingering and path.startswith("/update_weights")), "Cache flush failed after updating weights"
        if request.method == "POST" and release != "0.4.9" and not body:
            return web.json_response({"object": "error", "message": "a body is required"}, status=400)
        if request.method == "POST" and release == "1.0.1":
            if request.headers.get("Authorization") != f"Bearer {self._admin_key}":
                return web.json_response({"error": "Unauthorized"}, status=401)
            self._bracketed = path == "/begin_weight_update" or (self._bracketed and path != "/end_weight_update")
            if path == "/update_weights_from_distributed" and not self._bracketed:
                return web.json_response({"success": False, "message": "no update has begun"}, status=400)
        async with aiohttp.request(request.method, self._behind + path, data=body) as reply:
            if reply.status == 200 and path.startswith("/update_weight"):
                self._label = json.loads(body).get("weight_version") or json.loads(body)["new_version"]
            return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)

    async def _generate(self, request):
        body = await request.json()
        self.asked.append("/generate")
        settings = body["sampling_params"]
        if self.release == "0.4.9" and "sampling_seed" in settings:
            return web.json_response({"error": {"message": "unexpected keyword sampling_seed"}}, status=400)
        if self.release != "1.0.1" and len(body["input_ids"]) + settings["max_new_tokens"] >= 128:
            return web.json_response({"error": {"message": "it exceeds the context"}}, status=400)
        assert not body.keys() & {"incremental", "earlier"}
        await (response := web.StreamResponse()).prepare(request)
        if self.script:
            event = {"text": "", "meta_info": {"finish_reason": self.script.pop(0)}}
            await response.write_eof(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode())
            return response
        body["incremental"] = self.release == "1.0.1"  # as with --incremental-streaming-output
        async with aiohttp.request("POST", self._behind + "/generate", json=body) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    await response.write(f"data: {json.dumps(self._aged(json.loads(line[6:])))}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _aged(self, event):
        meta = event["meta_info"]
        meta["weight_version"] = self._label
        meta["weight_versions"] = [span | {"version": self._label} for span in meta["weight_versions"]]
        if self.release != "1.0.1":
            del meta["weight_versions"]
        if self.release == "0.4.9":
            del meta["weight_version"], event["output_ids"]
            if not meta["completion_tokens"]:
                del meta["output_token_logprobs"]
        return event
