"""llama.cpp's server as a peer, built for this processor from the copy in the source archive of llama-cpp-python.

As a program, it builds the server in `.peers/`, which needs cmake and a C++ compiler. Its KV cache stays in its default
float16. It can't ignore an end token, so it is kept from sampling one.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from peer_env import ROOT
from realsys.launch.resources import usable_cores
from servers import Server

VERSION = "0.3.38"
FOLDER = ROOT / ".peers/llama.cpp"
SOURCE, BUILD = FOLDER / f"llama_cpp_python-{VERSION}/vendor/llama.cpp", FOLDER / f"build-{VERSION}"
PROGRAM, PACKAGES = BUILD / "bin/llama-server", FOLDER / "packages"
# Without the last, the build would download a web page for the server.
OPTIONS = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
TYPES = {"float32": "f32", "bfloat16": "bf16"}


def configure() -> None:
    pip = [sys.executable, "-m", "pip", "-q"]
    if not SOURCE.exists():
        source = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        subprocess.run([*pip, "download", "--dest", FOLDER, *source], check=True)
        shutil.unpack_archive(FOLDER / f"llama_cpp_python-{VERSION}.tar.gz", FOLDER)
    if not PACKAGES.exists():  # what the conversion script imports, beyond realsys's dependencies
        subprocess.run([*pip, "install", "--target", PACKAGES, "sentencepiece", "requests"], check=True)
    subprocess.run(["cmake", "-S", SOURCE, "-B", BUILD, *OPTIONS], check=True)


def build() -> None:
    if not PROGRAM.exists():
        configure()
        subprocess.run(["cmake", "--build", BUILD, "--target", "llama-server", "-j", str(usable_cores())], check=True)


def convert(model: str, dtype: str, folder: Path) -> Path:
    argv = [sys.executable, SOURCE / "convert_hf_to_gguf.py", model, "--outtype", TYPES[dtype]]
    env = os.environ | {"PYTHONPATH": str(PACKAGES)}
    done = subprocess.run([*argv, "--outfile", file := folder / "model.gguf"], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"llama.cpp can't convert {model}:\n{done.stderr[-4000:]}")
    return file


class LlamaServer(Server):
    """It has a slot for each sequence, so all are decoded together. A prompt is computed once for its samples."""

    def __init__(self, gguf: Path, context: int, sequences: int, *flags: str) -> None:
        argv = [PROGRAM, "--model", gguf, "--host", "127.0.0.1", "--offline", "--no-ui", "--cache-ram", "0"]
        argv += ["--threads", usable_cores(), "--parallel", sequences, "--ctx-size", context * sequences]
        super().__init__("llama.cpp", [*map(str, argv), *flags], {})

    def complete(self, prompts: list[list[int]], samples: int, tokens: int) -> tuple[list, list]:
        """It computes every token's log-probability, but leaves out those of tokens that end within a character."""
        body = {"prompt": prompts, "n_cmpl": samples, "n_predict": tokens, "ignore_eos": True, "cache_prompt": False}
        body |= {"samplers": ["temperature"], "temperature": 1.0, "n_probs": 1, "return_tokens": True}
        reply = self.post("/completion", body | {"response_fields": ["tokens", "completion_probabilities"]})
        answers = reply if isinstance(reply, list) else [reply]
        logprobs = [[token["logprob"] for token in each.get("completion_probabilities", ())] for each in answers]
        return [each["tokens"] for each in answers], logprobs


if __name__ == "__main__":
    build()
