#!/bin/sh
# Builds the image with buildah, which needs no Docker engine, and runs the demo in it.
# Arguments go to `buildah build`, such as --build-arg BASE=IMAGE.
set -eu
cd "$(dirname "$0")/.."
export BUILDAH_ISOLATION="${BUILDAH_ISOLATION:-chroot}"

buildah build --file deploy/Dockerfile --tag micefleet:check "$@" .
container=$(buildah from --pull-never localhost/micefleet:check)
trap 'buildah rm "$container" >/dev/null' EXIT
entrypoint=$(buildah inspect --format '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}' "$container")

# As in a pod: the image's own user and entry point, and an empty /tmp.
run() {
    # shellcheck disable=SC2086
    buildah run --env TINI_SUBREAPER=1 --mount type=tmpfs,destination=/tmp "$container" -- $entrypoint "$@"
}
fail() {
    echo "$1" >&2
    exit 1
}

[ "$(run id -u)" = 10001 ] || fail "The image does not run as user 10001."
writable=$(run find /opt /etc /usr -readable ! -type l -writable -print -o ! -readable -prune)
[ -z "$writable" ] || fail "The image's user can write to $writable."

installed=$(run pip list --format freeze --exclude micefleet --exclude pip --exclude setuptools)
if echo "$installed" | tr 'A-Z_' 'a-z-' | sed -E ':dot; s/^([^=]*)\./\1-/; t dot' | grep -vxFf deploy/constraints.txt; then
    fail "These packages are not pinned in deploy/constraints.txt."
fi
run python -c "import lightgbm, pyreadstat, python_calamine, prefect_dask"

log=$(run env NUMBA_DEBUG_CACHE=1 micefleet demo)
echo "$log" | grep -q "data loaded" || fail "The demo did not load the image's compiled kernels."
if echo "$log" | grep "data saved"; then
    fail "The demo compiled these kernels again."
fi

log=$(run env NUMBA_DEBUG_CACHE=1 NUMBA_CPU_NAME=generic micefleet demo)
echo "$log" | grep -q "data saved" || fail "The demo did not compile its kernels for another CPU."
echo "The image runs the demo as user 10001, with this CPU's kernels and with another's."
