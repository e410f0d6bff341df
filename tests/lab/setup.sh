#!/bin/sh
# Install what the lab needs, on Debian or Ubuntu for amd64: setup.sh lab | guest | qemu | clients | peers | packages NAME...
set -eu
cd "$(dirname "$0")/../.."
cache=$(realpath .lab)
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
    # Several targets may get here at once, and apt does not wait for another apt.
    as_root flock /etc/apt env DEBIAN_FRONTEND=noninteractive \
        sh -c "apt-get update -qq && apt-get install -y -qq --no-install-recommends $missing" >/dev/null
}

# download SUITE PACKAGE,...: fetch these packages of a Debian release, and all that they need, into $debs.
download() {
    install_packages mmdebstrap debian-archive-keyring
    echo "Fetching the lab's programs from Debian $1"
    work=$(mktemp -d)
    chmod 755 "$work"
    debs=$work/root/var/cache/apt/archives
    # A mirror's lists of Debian testing expire within a week. Their signatures are still checked.
    [ "$1" = testing ] && fresh=false || fresh=true
    as_root mmdebstrap --quiet --variant=extract --skip=essential/unlink,cleanup/apt \
        --aptopt="Acquire::Check-Valid-Until \"$fresh\"" --include="$2" "$1" "$work/root"
}

# finish DIRECTORY: give $draft this name, unless another run was first.
finish() {
    chmod 755 "$draft"
    mv --no-target-directory "$draft" "$1" || [ -d "$1" ]
    as_root rm -rf "$work" "$draft"
}

# make_layer NAME DEB...: unpack what the guest lays over the host's /usr and /etc, into $cache/layers/NAME.
make_layer() {
    layer=$cache/layers/$1
    shift
    mkdir -p "$cache/layers" "$work/files/usr"
    for deb; do dpkg-deb --extract "$deb" "$work/files"; done
    draft=$(mktemp -d "$layer.XXXXXX")
    (
        cd "$work/files"
        for old in bin sbin lib lib64; do [ ! -d $old ] || cp -a $old usr/; done
        # The tests run on the host's Python.
        rm -rf usr/bin/py* usr/bin/pdb* usr/lib/python3* usr/share/python3 usr/share/doc usr/share/man usr/share/locale
        chmod -R a-s usr
        mkdir "$draft/etc"
        mv usr "$draft"
        for kept in lvm udev mke2fs.conf; do [ ! -e etc/$kept ] || mv etc/$kept "$draft/etc"; done
    )
    finish "$layer"
}

# The host's PostgreSQL, into $cache/postgres. Unpacked and not installed, which would start a server.
unpack_postgres() {
    echo "Fetching PostgreSQL"
    install_packages libpq5 tzdata
    apt-cache show postgresql >/dev/null 2>&1 || as_root flock /etc/apt apt-get update -qq
    version=$(apt-cache depends postgresql | sed -n 's/.*Depends: postgresql-\([0-9]*\)$/\1/p')
    packages="postgresql-$version postgresql-client-$version"
    # LLVM is large, and only compiles long queries.
    install_packages $(apt-cache depends $packages | awk '$1 == "Depends:" && $2 ~ /^lib/ && $2 !~ /llvm/ { print $2 }')
    work=$(mktemp -d)
    # A mirror drops a version once it has a newer one.
    (cd "$work" && { apt-get download -qq $packages || { as_root flock /etc/apt apt-get update -qq && apt-get download -qq $packages; }; })
    mkdir -p "$cache"
    draft=$(mktemp -d "$cache/postgres.XXXXXX")
    for deb in "$work"/*.deb; do dpkg-deb --extract "$deb" "$draft"; done
    ln -s "usr/lib/postgresql/$version/bin" "$draft/bin"
    finish "$cache/postgres"
}

# compile SOURCE NAME OPTION...: build $cache/bin/NAME, unless it is newer than its source.
compile() {
    source=tests/lab/$1 built=$cache/bin/$2
    shift 2
    [ ! -f "$built" ] || [ "$source" -nt "$built" ] || return 0
    install_packages gcc libc6-dev
    mkdir -p "$cache/bin"
    gcc "$@" -O2 -Wall -o "$built.$$" "$source"
    mv "$built.$$" "$built"
}

case $1 in
guest)
    mkdir -p "$cache/exchange"
    if [ ! -x "$cache/layers/trixie/usr/sbin/cryptsetup" ]; then
        rm -rf "$cache/layers/trixie"
        download trixie cryptsetup-bin,lvm2,dmeventd,udev,thin-provisioning-tools,e2fsprogs,xfsprogs,btrfs-progs,util-linux,mount,kmod
        make_layer trixie "$debs"/*.deb
    fi
    # The newer cryptsetup does not run on the older libdevmapper.
    if [ ! -x "$cache/layers/bookworm-lvm/usr/sbin/cryptsetup" ]; then
        rm -rf "$cache/layers/bookworm-lvm"
        download bookworm lvm2,dmeventd,cryptsetup-bin
        make_layer bookworm-lvm "$debs"/*lvm2*.deb "$debs"/dm*.deb "$debs"/libdevmapper*.deb "$debs"/libaio*.deb \
            "$debs"/*cryptsetup*.deb "$debs"/libargon2*.deb
    fi
    if [ ! -d "$cache/layers/trixie-mdadm" ]; then
        download trixie mdadm
        make_layer trixie-mdadm "$debs"/mdadm_*.deb
    fi
    for suite in testing trixie; do
        [ ! -d "$cache/kernels/$suite" ] || continue
        install_packages patchelf
        download $suite user-mode-linux
        mkdir -p "$cache/kernels"
        draft=$(mktemp -d "$cache/kernels/$suite.XXXXXX")
        # Each kernel runs on the libc of its own release.
        for deb in "$debs"/user-mode-linux_*.deb "$debs"/libc6_*.deb; do dpkg-deb --extract "$deb" "$draft"; done
        libraries=$cache/kernels/$suite/usr/lib/x86_64-linux-gnu
        patchelf --set-interpreter "$libraries/ld-linux-x86-64.so.2" --set-rpath "$libraries" "$draft/usr/bin/linux.uml"
        finish "$cache/kernels/$suite"
    done
    compile quick_dmsetup.c quick-dmsetup -static
    compile cut_commit.c cut-commit.so -shared -fPIC
    ;;
lab)
    # The cluster tests and the benchmarks also run LVM outside the guest.
    install_packages lvm2 thin-provisioning-tools xfsprogs btrfs-progs e2fsprogs kmod
    tests/lab/setup.sh guest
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
    install_packages fio
    cd tests/bench/peers
    GOBIN=$cache/bin go install tool
    ;;
clients)
    [ -d "$cache/postgres" ] || unpack_postgres
    # The released versions, 0.1.0 and 0.2.0, for the tests that run them.
    for released in 0c932c3 01c1838; do
        [ ! -d "$cache/source-$released" ] || continue
        git cat-file -e $released 2>/dev/null || git fetch --quiet --unshallow
        work= draft=$(mktemp -d "$cache/source-$released.XXXXXX")
        git archive $released csi_driver csi_proto | tar -x -C "$draft"
        finish "$cache/source-$released"
    done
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
