#!/usr/bin/env bash
# Cross-compiles a copy of the package for aarch64 and runs pytest on it under QEMU. The arguments are pytest's.
# It needs Debian 12 with gcc-aarch64-linux-gnu and qemu-user, and installs nothing outside build/arm.
set -euo pipefail
for tool in aarch64-linux-gnu-gcc qemu-aarch64; do
    command -v $tool >/dev/null || { echo "$tool is missing: apt-get install gcc-aarch64-linux-gnu qemu-user" >&2; exit 1; }
done
arm=$PWD/build/arm
root=$arm/root
packages=$root/usr/lib/python3/dist-packages
export RADIXLIB_TRACES=${RADIXLIB_TRACES:-$PWD/../shared/traces}

if [ ! -x "$arm/python" ]; then
    # An apt state of our own, in which nothing is installed, makes apt download every dependency.
    mkdir -p "$arm"/apt/{lists,archives}/partial "$root"
    touch "$arm/apt/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
         -o Dir::State="$arm/apt" -o Dir::State::status="$arm/apt/status" -o Dir::Cache="$arm/apt")
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends python3.11 libpython3.11-dev libstdc++6
    for deb in "$arm"/apt/archives/*.deb; do dpkg -x "$deb" "$root"; done
    "$HOST_PYTHON" -m pip --disable-pip-version-check --quiet install --target "$packages" --only-binary :all: \
        --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        numpy sortedcontainers tqdm pytest hypothesis msgspec pyzmq multidict openai anthropic
    # With -0 this script is `sys.executable`, so the tests' child processes are emulated too.
    cat > "$arm/python" <<SCRIPT
#!/bin/sh
PYTHONHOME="$root/usr" exec $(command -v qemu-aarch64) -L "$root" -0 "$arm/python" "$root/usr/bin/python3.11" "\$@"
SCRIPT
    chmod +x "$arm/python"
fi

# tar keeps the files' times, so only what changed is compiled again.
mkdir -p "$arm/tree"
rm -rf "$arm"/tree/{radixlib,tests,docs,benchmarks}
tar -c --exclude='*.so' --exclude=__pycache__ radixlib tests docs benchmarks setup.py pyproject.toml ./*.md |
    tar -x -C "$arm/tree"
cd "$arm/tree"
CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" SETUPTOOLS_EXT_SUFFIX=.cpython-311-aarch64-linux-gnu.so \
    CFLAGS="-I$root/usr/include/python3.11 -I$packages/numpy/_core/include -idirafter $root/usr/include ${CFLAGS:-}" \
    "$HOST_PYTHON" setup.py --quiet build_ext --inplace
exec "$arm/python" -m pytest -p no:cacheprovider "$@"
