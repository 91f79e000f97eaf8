#!/bin/sh
# numba reads its cache only from a folder that it can write to, and adds to it on a CPU unlike the builder's.
set -eu
[ -d "$NUMBA_CACHE_DIR" ] || cp -R /opt/micefleet/kernels "$NUMBA_CACHE_DIR"
exec "$@"
