#!/bin/sh
# Install what the lab needs, on Debian or Ubuntu for amd64: setup.sh lab | qemu | clients | peers | packages NAME...
set -eu
cd "$(dirname "$0")/../.."
cache=$PWD/.lab
export PATH="$PATH:/usr/sbin:/sbin"

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

install_packages() {
    command -v apt-get >/dev/null || { echo "The lab needs Debian or Ubuntu, for: $*" >&2; exit 1; }
    missing=
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    echo "Installing$missing"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
}

case $1 in
lab)
    install_packages lvm2 thin-provisioning-tools xfsprogs btrfs-progs e2fsprogs kmod
    install_packages user-mode-linux || echo "There is no User-mode Linux here, so the lab will use QEMU."
    ;;
qemu)
    install_packages qemu-system-x86 busybox-static cpio
    home=$cache/qemu
    [ ! -f "$home/initrd" ] || exit 0
    rm -rf "$home"
    mkdir -p "$home/initramfs/bin" "$home/initramfs/host"
    cd "$home"
    apt-get download -qq "$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2; exit }')"
    dpkg-deb -x linux-image-*.deb .
    rm linux-image-*.deb
    [ -d lib ] || ln -s usr/lib lib
    release=$(ls lib/modules)
    mv boot/vmlinuz-* vmlinuz
    depmod -b . "$release"
    cp "$(command -v busybox)" initramfs/bin/
    {
        echo '#!/bin/busybox sh'
        modprobe -d . -S "$release" --show-depends -a virtio_pci virtio_blk 9pnet_virtio 9p |
            awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
            cp "$module" initramfs/
            echo "busybox insmod /${module##*/}"
        done
        echo 'busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=524288,cache=loose host /host'
        echo 'busybox mount -t devtmpfs devtmpfs /host/dev'
        echo 'exec busybox switch_root /host "$LAB_INIT"'
    } >initramfs/init
    chmod +x initramfs/init
    (cd initramfs && find . | cpio --quiet -o -H newc) >initrd.new
    mv initrd.new initrd
    ;;
packages)
    shift
    install_packages "$@"
    ;;
peers)
    cd tests/bench/peers
    GOBIN=$cache/bin go install tool
    ;;
clients)
    if command -v go >/dev/null; then
        cd tests/clients
        GOBIN=$cache/bin go install tool
    elif [ -n "${CI:-}" ]; then
        echo "Go is needed to build csc and csi-sanity." >&2
        exit 1
    else
        echo "Go is not installed, so the tests that use csc and csi-sanity will be skipped."
    fi
    ;;
esac
