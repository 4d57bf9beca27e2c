"""The list of the files that realsys wrote into a folder: what it may delete there, and what they must still hold."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

MANIFEST = "trainer/manifest.json"
_BLOCK_BYTES = 4 << 20
_READERS = 8  # files that are hashed at once; reading and xxhash both release the GIL


class Written(NamedTuple):
    size: int
    mtime_ns: int
    xxh3_128: str | None  # None in a folder that is too short-lived to be worth hashing


Manifest = dict[str, Written]  # by the path within the folder


class Checksums:
    """Reads a file once, however many hard links lead to it, and again only if it has been written to since."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def of(self, path: Path) -> str:
        found = path.stat()
        key = found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
        if key not in self._known:
            digest, block = xxhash.xxh3_128(), memoryview(bytearray(min(found.st_size, _BLOCK_BYTES)))
            with open(path, "rb", buffering=0) as file:
                while size := file.readinto(block):
                    digest.update(block[:size])
            self._known[key] = digest.hexdigest()
        return self._known[key]


def describe(path: Path, checksums: Checksums | None, before: Written | None = None) -> Written:
    """A file whose size and mtime match `before` is not read."""
    found = path.stat()
    if before and (before.size, before.mtime_ns) == (found.st_size, found.st_mtime_ns):
        return before
    return Written(found.st_size, found.st_mtime_ns, checksums.of(path) if checksums else None)


def write_manifest(folder: Path, checksums: Checksums | None, known: Manifest | None = None) -> None:
    """Write the manifest of a finished folder. `known` has files that were copied, or that other ranks have hashed."""
    known = known or {}
    # On a network file system, a listing may still lack the files that other hosts have made.
    names = sorted(name for name in {*entries(folder), *known} - {MANIFEST} if (folder / name).is_file())
    with ThreadPoolExecutor(_READERS) as readers:
        found = readers.map(lambda name: describe(folder / name, checksums, known.get(name)), names)
        files = {name: each._asdict() for name, each in zip(names, found, strict=True)}
    (folder / MANIFEST).parent.mkdir(exist_ok=True)
    (folder / MANIFEST).write_text(json.dumps({"files": files}, indent=1), encoding="utf-8")


def read_manifest(folder: Path) -> Manifest | None:
    """None if the manifest is missing or damaged."""
    try:
        return {name: Written(**each) for name, each in json.loads((folder / MANIFEST).read_bytes())["files"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def differences(folder: Path, manifest: Manifest, checksums: Checksums, trust_mtime: bool = False) -> dict[str, str]:
    """What is wrong with each file that is not as it was written.

    With `trust_mtime`, a file whose size and time are unchanged is not read. That finds edits, but not a disk's faults.
    """

    def compare(name: str) -> str | None:
        written = manifest[name]
        try:
            found = (folder / name).stat()
            if not stat.S_ISREG(found.st_mode):
                return "is not a file"
            if found.st_size != written.size:
                return f"has {found.st_size} bytes instead of {written.size}"
            if trust_mtime and found.st_mtime_ns == written.mtime_ns:
                return None
            if written.xxh3_128 is None or checksums.of(folder / name) != written.xxh3_128:
                return "does not match its checksum"
        except FileNotFoundError:
            return "is missing"
        except OSError as error:
            return f"can't be read ({error.strerror})"
        return None

    with ThreadPoolExecutor(_READERS) as readers:
        return {name: fault for name, fault in zip(manifest, readers.map(compare, manifest), strict=True) if fault}


def additions(folder: Path, manifest: Manifest) -> list[str]:
    """The paths in `folder` that realsys did not write. It makes no symbolic links, so those always count."""
    if folder.is_symlink():
        return ["."]
    ours = {MANIFEST, *manifest}
    return [x for x in entries(folder) if (folder / x).is_symlink() or not (x in ours or (folder / x).is_dir())]


def entries(folder: Path) -> list[str]:
    """Files, folders and links at any depth. Links are not followed."""
    found = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)
    return sorted(str(path.relative_to(folder)) for path in found)
