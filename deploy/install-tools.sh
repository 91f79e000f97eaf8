#!/bin/sh
# Installs the programs that the slow tests and the deployment tests run into .tools/bin.
set -eu

tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
packages="kubernetes-helm=4.2 kubernetes-server=1.34 kubernetes-client=1.34 etcd=3.4 minio-server=2025 docker-compose=5"
packages="$packages postgresql=18 r-mice=3.19"

if [ "$(cat "$tools/installed" 2>/dev/null)" = "$packages" ]; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "The deployment tests install Helm and Kubernetes with micromamba, which is not on the PATH;" \
        "install micromamba and run this again." >&2
    exit 1
fi

rm -rf "$tools"
# shellcheck disable=SC2086
micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge $packages
echo "$packages" >"$tools/installed"
