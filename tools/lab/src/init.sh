#!/busybox sh
# shellcheck shell=dash
# A guest's first process: enters the host's root, sets up the network and becomes the agent.
# A failure here ends init, so the kernel panics and the lab shows the console.
set -eu

# The kernel passes these on from its command line.
: "${lab_name:?}" "${lab_ipv4:?}" "${lab_ipv6:?}"

/busybox mkdir -p /bin /host
/busybox --install -s /bin
export PATH=/bin
run_directory=$(cat /run-directory)
kernel_directory=$(cat /kernel-directory)
rdma_driver=$(cat /rdma-driver)

for module in /*.ko; do
    insmod "$module"
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=262144 host /host

# An MTU of 4200 lets one RoCE packet carry a whole page.
connect="ip link set lo up; ip link set eth0 mtu 4200 up; \
ip address add $lab_ipv4/24 dev eth0; ip address add $lab_ipv6/64 dev eth0 nodad; \
rdma link add ${rdma_driver}0 type $rdma_driver netdev eth0"

# shellcheck source=tools/lab/src/systemd.sh
[ ! -e /systemd.sh ] || . /systemd.sh

mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs -o mode=755 tmpfs /host/run
hostname "$lab_name"

# The modules are not where modprobe looks, and the host's own module settings must not apply.
mkdir /host/run/bin
ln -s "$kernel_directory" /host/run/kernel
cat >/host/run/bin/modprobe <<'END'
#!/bin/sh
exec /sbin/modprobe --config /dev/null --dirname /run/kernel "$@"
END
chmod +x /host/run/bin/modprobe
echo /run/bin/modprobe >/host/proc/sys/kernel/modprobe

exec switch_root /host /usr/bin/env -i SWAPMEET_CONFIG=/dev/null \
    PATH="$run_directory/bin:/run/bin:/usr/sbin:/usr/bin:/sbin:/bin" \
    /bin/sh -euc "$connect; exec lab-guest agent /dev/vport*p1"
