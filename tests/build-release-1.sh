#!/usr/bin/env bash
# Prints the path of release 1's binary, which it first builds from git unless that is cached.
# With the argument `release`, the binary is optimised.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=4784e2e01519a5d36fb3210352be7a4e69762e40
cache="${XDG_CACHE_HOME:-$HOME/.cache}/moorline-ci"
profile="${1:-debug}"
binary="$cache/release-1/moorline${1:+-$1}"

if [ ! -x "$binary" ]; then
    mkdir -p "$cache/release-1"
    # Several tests may ask at once. One builds, and the others wait.
    exec 9>"$cache/builds.lock"
    flock 9
fi
if [ ! -x "$binary" ]; then
    if ! git cat-file -e "$commit^{commit}"; then
        echo "release 1 ($commit) is not in this clone; run \`git fetch --unshallow\`" >&2
        exit 1
    fi
    build="$cache/release-1/source"
    mkdir -p "$build"
    # The next release shares the target directory, and `-m` keeps cargo from taking its crates for these.
    git archive "$commit" | tar -xm -C "$build"
    (cd "$build" && cargo build --locked --package moorline-cli --bin moorline ${1:+--profile "$1"} \
        --config profile.dev.package.moorline-kernel.opt-level=0 --config profile.dev.package.moorline-sim.opt-level=0 \
        --target-dir "$cache/builds" >&2 9>&-)
    # A rename, so that a build that is cut short leaves no binary.
    mv "$cache/builds/$profile/moorline" "$binary"
    rm -rf "$build"
fi
echo "$binary"
