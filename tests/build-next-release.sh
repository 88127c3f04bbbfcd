#!/usr/bin/env bash
# Prints the path of a binary that stands for a later release: this source, with one more workload key, `colour`.
# The edits are those of the recipe in ARCHITECTURE.md.
set -euo pipefail
cd "$(dirname "$0")/.."

cache="${XDG_CACHE_HOME:-$HOME/.cache}/moorline-ci"
source="$cache/next-release/source"
binary="$cache/next-release/moorline"
mkdir -p "$cache/next-release"
exec 9>"$cache/builds.lock"
flock 9

rm -rf "$source"
mkdir "$source"
git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -xm -C "$source"
cd "$source"

# Fails if the line that it edits is no longer there.
edit() {
    cp "$1" before
    sed -i "$2" "$1"
    if cmp -s "$1" before; then
        echo "$0: \`$2\` matches nothing in $1" >&2
        exit 1
    fi
}
edit kernel/src/format/level.rs 's/CURRENT: Self = .*/CURRENT: Self = Self(1000);/'
edit kernel/src/model/template.rs 's/^pub struct Template {/& #[n(63)] pub colour: Option<String>,/'
edit kernel/src/model/template.rs 's/^            package: None,/& colour: None,/'
edit kernel/src/model/template.rs 's/^            runtime: _,/& colour: _,/'
edit kernel/src/model/template.rs '/^impl Template {/,$ s/pub fn level(&self) -> Level {/& if self.colour.is_some() { return Level::CURRENT; }/'
edit plane/src/client/workload/keys.rs '/ const WORKLOAD: /a Key { name: "colour", shape: Shape::Word, about: "Any", read: |field, workload, reader| workload.spec.template_mut().colour = reader.word(field), write: |workload| Some(json!(workload.spec.template.colour)) },'

# With `--workspace` the dependencies have the features that they have in the tests. Only campaigns need those crates optimised.
cargo build --locked --workspace --bin moorline \
    --config profile.dev.package.moorline-kernel.opt-level=0 \
    --config profile.dev.package.moorline-raft.opt-level=0 \
    --config profile.dev.package.moorline-sim.opt-level=0 \
    --target-dir "$cache/builds" >&2 9>&-
mv "$cache/builds/debug/moorline" "$binary"
echo "$binary"
