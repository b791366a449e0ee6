# shellcheck shell=dash
# Sourced by init.sh in a guest that runs systemd: lays its disk over the host's root.

mkdir /disk /proc
mount -t proc proc /proc
mount -t devtmpfs devtmpfs /dev
mount -t ext4 /dev/vda /disk
is_new=false
if [ ! -d /disk/upper ]; then
    is_new=true
    # These whiteouts hide the host's own services and packages, and any sign of a container.
    for path in .dockerenv etc/fstab etc/hostname etc/hosts etc/init.d etc/machine-id etc/swapmeet \
        etc/dpkg/dpkg.cfg.d etc/modprobe.d etc/modules-load.d etc/sysctl.d etc/systemd/system \
        etc/apt etc/needrestart usr/lib/modules var/cache/apt var/lib/apt var/lib/dpkg var/log; do
        mkdir -p "/disk/upper/$(dirname $path)" /disk/work
        mknod "/disk/upper/$path" c 0 0
    done
fi
mkdir /lower
mount --move /host /lower
mount -t overlay -o lowerdir=/lower,upperdir=/disk/upper,workdir=/disk/work root /host

if $is_new; then
    cd /host || exit
    units=etc/systemd/system
    mkdir -p $units/sysinit.target.wants $units/multi-user.target.wants var/log/journal \
        var/lib/dpkg/info var/lib/dpkg/updates var/lib/apt/lists/partial var/log/apt \
        var/cache/apt/archives/partial etc/apt/apt.conf.d etc/apt/preferences.d etc/apt/sources.list.d
    ln -s "${kernel_directory:?}/lib/modules" usr/lib/modules
    echo "${lab_name:?}" >etc/hostname
    tr -d - </proc/sys/kernel/random/uuid >etc/machine-id
    # As on any Debian, its own name leads to loopback.
    printf '127.0.0.1 localhost\n192.0.2.1 node1\n192.0.2.2 node2\n' |
        sed "s/^${lab_ipv4:?} /127.0.1.1 /" >etc/hosts
    # apt installs nothing while a package lacks what it depends on.
    awk -v RS= -v 'ORS=\n\n' '$2 ~ /^(libc6|libgcc-s1|mount|util-linux)$/' \
        /lower/var/lib/dpkg/status | grep -Ev '^(Pre-)?Depends:' >var/lib/dpkg/status
    printf '#!/bin/sh\nexec "$@"\n' >usr/local/bin/sudo
    chmod +x usr/local/bin/sudo
    for unit in dbus.service dbus.socket getty.target ldconfig.service systemd-binfmt.service \
        systemd-journal-catalog-update.service systemd-logind.service systemd-sysusers.service \
        systemd-tmpfiles-setup.service systemd-tmpfiles-clean.timer; do
        ln -s /dev/null $units/$unit
    done
    cat >$units/lab-agent.service <<END
[Unit]
DefaultDependencies=no
[Service]
Environment=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:${run_directory:?}/bin
ExecStart=/bin/sh -c 'exec lab-guest agent /dev/vport*p1'
END
    cat >$units/lab-network.service <<END
[Unit]
Wants=network.target
Before=network.target network-online.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -ec '${connect:?}'
ExecStop=ip link set eth0 down
END
    ln -s ../lab-agent.service $units/sysinit.target.wants/
    ln -s ../lab-network.service /lib/systemd/system/remote-fs.target $units/multi-user.target.wants/
    cd /
fi
umount /proc
mount --move /dev /host/dev
exec switch_root /host /lib/systemd/systemd --unit=multi-user.target
