"""Identifies the callers of a server that has no API key.

Binding to loopback is not enough, since web pages and the machine's other users can reach it too.
"""

import contextlib
import ipaddress
import os
import socket
import struct
from typing import Any

from aiohttp import web

# From Linux's netlink.h, sock_diag.h and inet_diag.h
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _LISTENING = 4, 20, 1, 10
_HEADER = struct.Struct("=IHHII")
_REPLY = struct.Struct("=xB62xII")  # of an inet_diag_msg: the state, the uid and the inode


def from_web_page(request: web.Request) -> bool:
    headers = request.headers
    return "Origin" in headers or "Referer" in headers or headers.get("Sec-Fetch-Site", "none") != "none"


def from_browser(request: web.Request) -> bool:
    """Stricter than `from_web_page`: a page can cause a GET without those headers, but not change its User-Agent."""
    return request.headers.get("User-Agent", "").startswith("Mozilla/") or "Sec-Fetch-Site" in request.headers


def names_this_machine(host: str, given: str) -> bool:
    """Whether the Host header `host` is loopback or `given`.

    This stops DNS rebinding: a page whose domain resolves to 127.0.0.1 still sends that domain.
    """
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(name)
        return address.is_loopback or address.is_unspecified  # TRL's client calls 0.0.0.0 by default
    return name.removesuffix(".") in ("localhost", given.lower())


def is_own_user(peer: tuple[Any, ...], local: tuple[Any, ...]) -> bool:
    """Whether the other end of a loopback connection is a socket of this process's user."""
    with contextlib.suppress(OSError, AttributeError, struct.error):  # not Linux, or a sandbox without sock_diag
        return _owner(peer, local) == os.geteuid()
    return _held_by_own_process(peer, local)


def _owner(peer: tuple[Any, ...], local: tuple[Any, ...]) -> int | None:
    """The uid that owns the peer's socket. This asks sock_diag for one socket, where /proc/net/tcp would list all."""
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    addresses = (socket.inet_pton(family, end[0]) for end in (peer, local))
    query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, 0xFFFFFFFF)
    query += struct.pack("!HH16s16s4x", peer[1], local[1], *addresses) + b"\xff" * 8  # any interface, and no cookie
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + query)
        reply = kernel.recv(4096)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        raise OSError("sock_diag did not return the socket")
    state, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    return uid if inode and state != _LISTENING else None  # a socket that its process has closed is listed as root's


def _held_by_own_process(peer: tuple[Any, ...], local: tuple[Any, ...]) -> bool:
    import psutil

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().effective == os.geteuid():
                ends = [(tuple(each.laddr), tuple(each.raddr)) for each in process.net_connections("tcp")]
                if (peer[:2], local[:2]) in ends:
                    return True
    return False
