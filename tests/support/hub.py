"""As much of the hub's API as `datasets` needs to load one dataset, or `transformers` one model, on loopback."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

COMMIT = "a" * 40


@contextlib.contextmanager
def serving(name, folder, kind="datasets"):
    def entry(path):
        kind = "file" if path.is_file() else "directory"
        return {"type": kind, "path": str(path.relative_to(folder)), "size": path.stat().st_size, "oid": COMMIT}

    def answer(path, query, form):
        api, files = f"/api/{kind}/{name}", f"/{kind}/{name}/resolve/".removeprefix("/models")
        if path.startswith(files):
            file = folder / path.removeprefix(files).partition("/")[2]
            return file.read_bytes() if file.is_file() else None
        if path.startswith(f"{api}/tree/"):
            under = folder / path.removeprefix(f"{api}/tree/").partition("/")[2]
            pattern = "**/*" if "recursive=true" in query.lower() else "*"
            return [*map(entry, under.glob(pattern))] if under.is_dir() else None
        if path.startswith(f"{api}/paths-info/"):
            return [entry(folder / each) for each in form.get("paths", []) if (folder / each).exists()]
        return {"id": name, "sha": COMMIT} if path.startswith(api) else None

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = urllib.parse.unquote(self.path).partition("?")
            form = urllib.parse.parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            found = answer(path, query, form)
            body = found if isinstance(found, bytes) else json.dumps(found).encode()
            self.send_response(404 if found is None else 200)
            if found is None:
                self.send_header("X-Error-Code", "EntryNotFound" if name in path else "RepoNotFound")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
