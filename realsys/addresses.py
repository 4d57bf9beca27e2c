"""This machine's network addresses, and whether something listens at one."""

import contextlib
import socket

from realsys.errors import ConfigError, suggestion


def bind_host(interface: str | None) -> str:
    """The IP address to bind and publish: loopback, a given address, or that of a network interface."""
    if interface is None:
        return "127.0.0.1"
    import ipaddress

    import psutil

    try:
        address = ipaddress.ip_address(interface)
    except ValueError:
        interfaces = psutil.net_if_addrs()
        if interface not in interfaces:
            raise ConfigError(
                f"there is no network interface {interface!r}{suggestion(interface, interfaces)}"
            ) from None
        for family in (socket.AF_INET, socket.AF_INET6):
            for entry in interfaces[interface]:
                if entry.family == family and "%" not in entry.address:  # link-local addresses mean nothing elsewhere
                    return entry.address
        raise ConfigError(f"the network interface {interface!r} has no IP address") from None
    if address.is_unspecified:
        raise ConfigError(f"others can't connect to {interface}; name one network interface or one of its addresses")
    return str(address)


def url_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def interface_of(host: str) -> str:
    import psutil

    found = (name for name, entries in psutil.net_if_addrs().items() if any(each.address == host for each in entries))
    return next(found, "lo")


def address_towards(host: str) -> str:
    """The local address that routes to `host`. Connecting a UDP socket sends nothing."""
    family, *_, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)
        return route.getsockname()[0]


def is_listening(endpoint: str, timeout: float = 10.0) -> bool:
    """`endpoint` is `host:port`, with or without `tcp://`."""
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    with contextlib.suppress(OSError, ValueError, OverflowError):
        socket.create_connection((host.strip("[]"), int(port)), timeout).close()
        return True
    return False
