#!/bin/sh
# Gets redis-server, gcc and a browser from the system's packages, where that needs no password. Tests that lack one skip.
missing() {
    for program in redis-server cc chromedriver; do command -v $program >/dev/null || echo $program; done
}
[ -z "$(missing)" ] && exit 0

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo -n "$@" 2>/dev/null; fi
}

if command -v apt-get >/dev/null; then
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-server gcc libc6-dev
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium chromium-driver
elif command -v dnf >/dev/null; then
    as_root dnf install -y redis gcc chromium chromedriver
elif command -v brew >/dev/null; then
    brew install redis
fi
for program in $(missing); do
    echo "$program could not be installed; the tests that need it will be listed as skipped" >&2
done
