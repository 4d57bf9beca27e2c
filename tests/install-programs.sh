#!/bin/sh
# Gets redis-server and gcc from the system's packages, where that needs no password. Tests that lack one skip.
command -v redis-server >/dev/null && command -v cc >/dev/null && exit 0

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@" 2>/dev/null; fi
}

if command -v apt-get >/dev/null; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server gcc libc6-dev
elif command -v dnf >/dev/null; then
    as_root dnf install -y redis gcc
elif command -v brew >/dev/null; then
    brew install redis
fi
for program in redis-server cc; do
    command -v $program >/dev/null || echo "$program could not be installed; the tests that need it will be listed as skipped" >&2
done
