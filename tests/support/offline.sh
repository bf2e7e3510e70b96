#!/bin/sh
# Runs a command where only loopback can be reached, if this user may make a network namespace.
if command -v ip >/dev/null && unshare --net true 2>/dev/null; then
    exec unshare --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
fi
echo "offline.sh: cannot make a network namespace here; relying on the test's own loopback settings" >&2
exec "$@"
