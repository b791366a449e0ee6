# shellcheck shell=bash
# Sourced by the scripts beside it: enters the checkout and installs what the build and the lab lack.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

build_packages=(build-essential clang cmake libclang-dev pkg-config)
client_packages=(fio iproute2 libnbd-bin libnss-wrapper procps qemu-utils rpm)
lab_packages=(
    busybox-static cpio cryptsetup-bin debian-archive-keyring dropbear-bin e2fsprogs ibverbs-providers
    kmod libelf1 libibverbs1 librdmacm1 mdadm mount openssh-client perftest postgresql
    qemu-system-x86 strace systemd udev util-linux xfsprogs xz-utils zstd "${client_packages[@]}"
)

fail() {
    echo "$0: $*" >&2
    exit 1
}

# install_missing PACKAGE...
install_missing() {
    command -v apt-get >/dev/null || fail "this script needs Debian or Ubuntu"
    command -v cargo >/dev/null || fail "cargo is not on the path; install Rust with rustup"

    local package answer missing=() as_root=()
    for package in "$@"; do
        is_installed "$package" || missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0

    echo "These packages are needed, and will be installed with apt-get: ${missing[*]}" >&2
    if [[ -t 0 ]]; then
        read -r -p "Go on? [Y/n] " answer
        [[ ${answer:-y} == [Yy]* ]] || fail "nothing was installed"
    fi
    if ((EUID != 0)); then
        command -v sudo >/dev/null || fail "there is no sudo; install them as root"
        as_root=(sudo)
    fi
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

# Installed packages may also go by a name that they provide, as librdmacm1t64 does by librdmacm1.
is_installed() {
    dpkg-query --show --showformat '${db:Status-Status} ${Package} ${Provides} \n' |
        grep -E "^installed( .*)? $1[ ,]" >/dev/null
}

# build PACKAGE...: installs these and what the build needs, and builds every program.
build() {
    install_missing "${build_packages[@]}" "$@"
    cargo build --release --workspace
}

prepare_lab() {
    [[ $(uname -m) == x86_64 ]] || fail "the lab's guests run this host's programs, and are x86-64"
    # A backported qemu-utils makes way for QEMU itself, and then has to be installed again.
    install_missing "${build_packages[@]}" "${lab_packages[@]}"
    build "${lab_packages[@]}"
}

# lab SUBCOMMAND [OPTION...]
lab() {
    exec cargo run --release --quiet --bin lab -- "$@"
}
