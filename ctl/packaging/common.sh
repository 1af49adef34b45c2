# shellcheck shell=sh disable=SC2034 # the scripts that source this use the variables
# What deb.sh and rpm.sh share. It reads their arguments, and stages the files under $root.
[ $# = 2 ] || { echo "usage: $0 BINARY FOLDER" >&2; exit 2; }
umask 022
mkdir -p "$2"
binary=$(realpath "$1")
out=$(realpath "$2")
here=$(realpath "$(dirname "$0")")
repository=$here/../..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 1' HUP INT TERM

in_repository() { git -C "$repository" "$@" 2>/dev/null; }
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(in_repository log -1 --format=%ct || date +%s)}
export SOURCE_DATE_EPOCH

# A build between releases sorts after the last one, and after each earlier build.
version=$("$binary" --version)
version=$(echo "${version#shunt }" | tr - '~')
if commit=$(in_repository rev-parse --short=8 HEAD) && ! in_repository describe --tags --exact-match >/dev/null; then
    version=$version+git$(date -u -d "@$SOURCE_DATE_EPOCH" +%Y%m%d%H%M%S).$commit
fi
version=${PACKAGE_VERSION:-$version}
maintainer=${PACKAGE_MAINTAINER:-The shunt authors <shunt@example.org>}
summary="Storage target that serves NVMe drives over TCP and RDMA"
description="shunt serves NVMe drives, block devices and files to hosts that use their
stock NVMe/TCP or NVMe/RDMA driver. Data arrives through AF_XDP, kernel sockets
or an RDMA device, and drives are reached through VFIO. Installing it exports
nothing: write a configuration with \"shunt init\", then enable shunt.service."

root=$scratch/root
docs=$root/usr/share/doc/shunt
"$here/stage.sh" "$binary" "$root"
mkdir -p "$docs/docs" "$docs/examples"
install -m 644 "$repository/README.md" "$docs/"
install -m 644 "$repository"/docs/* "$docs/docs/"
install -m 644 "$repository"/ctl/monitoring/* "$docs/examples/"
"$here/notices.sh" >"$scratch/notices"
gzip -9n <"$scratch/notices" >"$docs/third-party-notices.gz"
