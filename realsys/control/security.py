"""Authentication: a run's secret, and the keys derived from it."""

import hashlib
import os
from functools import cached_property

import zmq
from zmq.utils import z85

from realsys.errors import ConfigError

SECRET_VARIABLE = "REALSYS_SECRET_FILE"
MIN_SECRET_BYTES = 16


class Secret:
    """Whoever can read the file at `path` may call any command of any worker.

    The secret must be random, since anyone who records a handshake can test guesses against it.
    """

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.proven = False  # whether any server has accepted this secret
        try:
            with open(path, "rb") as file:
                self._bytes = file.read(4096).strip()
        except OSError as error:
            raise ConfigError(f"the secret file {path} can't be read: {error.strerror}") from None
        if len(self._bytes) < MIN_SECRET_BYTES:
            raise ConfigError(f"the secret in {path} is too short: it needs {MIN_SECRET_BYTES} characters or more")

    @classmethod
    def for_new_run(cls, private_folder: str) -> "Secret":
        if given := os.environ.get(SECRET_VARIABLE):
            return cls(given)
        path = os.path.join(private_folder, "secret")
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(os.urandom(32).hex())
        return cls(path)

    @classmethod
    def for_live_run(cls, advertised: str | None) -> "Secret":
        """The secret in REALSYS_SECRET_FILE, or else in the file that the run's controller has advertised."""
        if given := os.environ.get(SECRET_VARIABLE):
            return cls(given)
        # Anyone who can write to the name store can choose that path, so trust only a file private to this user.
        if advertised and os.path.isfile(advertised):
            found = os.stat(advertised)
            if found.st_uid == os.getuid() and not found.st_mode & 0o077:
                return cls(advertised)
        raise ConfigError(
            f"the run's secret can't be found: set {SECRET_VARIABLE} to the file that its controller uses"
        )

    def _derive(self, purpose: bytes) -> bytes:
        return hashlib.blake2b(self._bytes, digest_size=32, person=purpose).digest()

    @cached_property
    def http_token(self) -> str:
        return self._derive(b"http").hex()

    @cached_property
    def server_keys(self) -> tuple[bytes, bytes]:
        """Public and private CURVE key, in Z85."""
        return _key_pair(self._derive(b"curve server"))

    @cached_property
    def client_keys(self) -> tuple[bytes, bytes]:
        return _key_pair(self._derive(b"curve client"))


def _key_pair(seed: bytes) -> tuple[bytes, bytes]:
    private = z85.encode(seed)
    return zmq.curve_public(private), private
