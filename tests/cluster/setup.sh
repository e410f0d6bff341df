#!/bin/sh
# Install what the cluster tests need into .lab: setup.sh programs | sidecars | e2e | image | release | released
set -eu
cd "$(dirname "$0")/../.."
cache=$PWD/.lab
released=01c1838

need() { command -v "$1" >/dev/null || { echo "The cluster tests need $1, $2." >&2; exit 1; }; }

# Static, to run in an empty image. Not optimised, which saves much of the compiler's time.
go_install() { CGO_ENABLED=0 GOGC=400 GOBIN=$cache/bin go install -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' "$@"; }

buildah="buildah --root $cache/images --runroot $cache/images-run --storage-driver overlay"

# build SUITE NAME DIRECTORY. No registry is asked: the base is bootstrapped, and trusts the certificates that
# this machine trusts.
build() {
    if ! $buildah inspect --type image "localhost/$1" >/dev/null 2>&1; then
        mmdebstrap --quiet --variant=apt --dpkgopt='path-exclude=/usr/share/doc/*' \
            --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
            --customize-hook='upload /etc/ssl/certs/ca-certificates.crt /etc/pip.crt' \
            --customize-hook='printf "[global]\ncert = /etc/pip.crt\n" >"$1/etc/pip.conf"' \
            "$1" "$cache/base.tar"
        base=$($buildah from scratch)
        $buildah add --quiet "$base" "$cache/base.tar" / >/dev/null
        $buildah commit --quiet --rm "$base" "localhost/$1" >/dev/null
        rm "$cache/base.tar"
    fi
    $buildah build --quiet --layers --isolation chroot --pull-never --build-arg "BASE=localhost/$1" --tag "$2" "$3" >/dev/null
    $buildah rmi --prune >/dev/null
}

case $1 in
programs)
    tests/lab/setup.sh packages buildah mmdebstrap containerd runc containernetworking-plugins \
        iproute2 bubblewrap busybox-static openssl socat
    need micromamba "to install Kubernetes, etcd and Helm from conda-forge"
    [ -x "$cache/kubernetes/bin/helm" ] ||
        micromamba create --quiet --yes --prefix "$cache/kubernetes" --override-channels --channel conda-forge \
            kubernetes-server=1.34.3 kubernetes-node=1.34.3 kubernetes-client=1.34.3 kubernetes-helm=4.2.0 \
            etcd=3.4.16
    if [ ! -x "$cache/bin/promtool" ]; then
        # Unpacked and not installed, which would start a server.
        mkdir -p "$cache/bin"
        cd "$cache"
        apt-get download -qq prometheus
        dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x -C bin --strip-components=3 ./usr/bin/promtool
        rm prometheus_*.deb
    fi
    ;;
sidecars)
    need go "to build the CSI sidecars"
    cd tests/cluster/sidecars
    go_install tool
    client=$(go list -m -f '{{.Dir}}' github.com/kubernetes-csi/external-snapshotter/client/v8)
    cat "$client"/config/crd/snapshot.*.yaml >"$cache/snapshot-crds.yaml"
    ;;
e2e)
    need go "to build Kubernetes' storage suite"
    tests/lab/setup.sh packages dropbear-bin openssh-client
    cd tests/cluster/e2e/suite
    go_install . tool
    ;;
image)
    build trixie localhost/headroom-csi .
    ;;
release)
    BUILDAH_ISOLATION=chroot make --no-print-directory -o cluster-programs release BUILDAH="$buildah" BASE=localhost/trixie
    ;;
released)
    # The chart and the image that an upgrade starts from.
    if [ ! -d "$cache/released-$released" ]; then
        git cat-file -e $released 2>/dev/null || git fetch --quiet --unshallow
        source=$(mktemp -d "$cache/released.XXXXXX")
        git archive $released | tar -x -C "$source"
        build trixie localhost/headroom-csi-released "$source"
        mv "$source" "$cache/released-$released"
    fi
    ;;
esac
