#!/usr/bin/env bash
# Prints the path of release 1's binary, which it first builds from git unless that is cached.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=4784e2e01519a5d36fb3210352be7a4e69762e40
cache="${XDG_CACHE_HOME:-$HOME/.cache}/moorline-ci/release-1"
binary="$cache/moorline"

if [ ! -x "$binary" ]; then
    mkdir -p "$cache"
    # Several tests may ask at once. One builds, and the others wait.
    exec 9>"$cache/lock"
    flock 9
fi
if [ ! -x "$binary" ]; then
    if ! git cat-file -e "$commit^{commit}"; then
        echo "release 1 ($commit) is not in this clone; run \`git fetch --unshallow\`" >&2
        exit 1
    fi
    build="$cache/build"
    mkdir -p "$build"
    git archive "$commit" | tar -x -C "$build"
    (cd "$build" && cargo build --locked --package moorline-cli --bin moorline --target-dir target >&2 9>&-)
    # A rename, so that a build that is cut short leaves no binary.
    mv "$build/target/debug/moorline" "$binary"
    rm -rf "$build"
fi
echo "$binary"
