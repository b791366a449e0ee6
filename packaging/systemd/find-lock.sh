# shellcheck shell=sh
# Sourced by the scripts beside it, which run in the cgroup of a unit that serves a volume.

cgroup=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)

# Sets $worker to the unit's worker process and $lock to its lock file, RUN_DIR/NAME.lock, or fails
# if there is no worker. The path comes from the worker's open files, because the run directory and
# the volume's name may have changed in the configuration since the worker started.
find_lock() {
    while read -r worker; do
        lock=$(find "/proc/$worker/fd" -lname '*.lock' -printf %l -quit 2>/dev/null)
        [ -z "$lock" ] || return 0
    done <"$cgroup/cgroup.procs"
    return 1
}
