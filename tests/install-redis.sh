#!/bin/sh
# Gets redis-server from the system's packages, where that needs no password. Without it, the tests that need it skip.
command -v redis-server >/dev/null && exit 0

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@" 2>/dev/null; fi
}

if command -v apt-get >/dev/null; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server
elif command -v dnf >/dev/null; then
    as_root dnf install -y redis
elif command -v brew >/dev/null; then
    brew install redis
fi
command -v redis-server >/dev/null || echo "redis-server could not be installed; the tests that need it will be listed as skipped" >&2
