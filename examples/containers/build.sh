#!/usr/bin/env bash
# Makes db.tar, app.tar and proxy.tar beside this file, from this machine's own Debian packages, so that no registry is
# needed. Run it as root, with buildah, busybox-static, postgresql and nginx-light installed.
set -euo pipefail
cd "$(dirname "$0")"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
buildah=(buildah --root "$scratch/storage" --runroot "$scratch/run" --storage-driver vfs)
postgres=(/usr/lib/postgresql/*/bin)

# Puts programs in a directory, with the libraries that they load.
gather() {
    local root="$scratch/context/$1"
    shift
    mkdir -p "$root"
    { printf '%s\n' "$@"; ldd "$@" | grep -o '[[:space:]]/[^ ]*'; } | sort -u | xargs cp --parents --dereference -t "$root"
}
gather db "${postgres[0]}"/{initdb,postgres,pg_isready} "${postgres[0]%bin}"lib/{plpgsql,dict_snowball}.so /usr/bin/setpriv
cp -r --parents --dereference /usr/share/postgresql "$scratch/context/db"
gather app "${postgres[0]}/psql"
gather proxy /usr/sbin/nginx
cp /bin/busybox Containerfile db.sh visits.sh "$scratch/context"

for image in db app proxy; do
    "${buildah[@]}" bud --quiet --layers --isolation chroot --build-arg "POSTGRES=${postgres[0]}" \
        --target "$image" --tag "$image" "$scratch/context" >/dev/null
    "${buildah[@]}" push --quiet "$image" "oci-archive:$image.tar"
done
