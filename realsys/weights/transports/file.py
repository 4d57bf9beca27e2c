"""The file transport: a version is one safetensors file, which appears by rename."""

import os
from pathlib import Path

from torch import Tensor

from realsys.weights.layout import Checksum, Weights, blank, check_header, header, pieces, read_header
from realsys.weights.version import Version, WeightsRefused, refusing

Key = tuple[int, int]  # a version's rollback and number


def path_of(folder: str, key: Key) -> Path:
    return Path(folder, f"{key[0]:06d}-{key[1]:012d}.safetensors")


def published(folder: str) -> list[Key]:
    """The oldest first."""
    names = (path.stem.split("-") for path in Path(folder).glob("*-*.safetensors"))
    return sorted((int(rollback), int(number)) for rollback, number in names)


def publish(weights: Weights, folder: str, rollback: int, number: int) -> tuple[str, str]:
    """Write a version, and return its path and checksum."""
    path, draft = path_of(folder, (rollback, number)), Path(folder, "draft")
    checksum = Checksum(head := header(weights))
    with open(draft, "wb") as file:
        file.write(head)
        for piece in pieces(weights):
            checksum.update(piece.data)
            file.write(piece.data)
    os.replace(draft, path)
    return str(path), checksum.hexdigest()


def receive(version: Version, current: Weights) -> dict[str, Tensor]:
    """The version's tensors, if they fit the places in `current` and have the trainer's checksum."""
    tensors = blank(current)  # copies, so that what has been checked can't change with the file
    with refusing(version), open(version["path"], "rb") as file:
        check_header(head := read_header(file), tensors)
        checksum = Checksum(head)
        for piece in pieces(tensors):
            if file.readinto(piece.data) < piece.nbytes:
                raise WeightsRefused(f"{version['path']} is cut short")
            checksum.update(piece.data)
        if checksum.hexdigest() != version["checksums"]:
            raise WeightsRefused("it does not have the trainer's checksum")
    return tensors
