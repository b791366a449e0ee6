#!/bin/sh
# Prints the state of a guest whose scenario has failed. It reads no process's memory or command
# line, since that would wait for swap that has stalled.
set +e
exec 2>/dev/null
tail -n 40 /run/*/*.log
grep '' /proc/meminfo /proc/net/tcp /sys/fs/cgroup/*/memory.current /sys/fs/cgroup/*/memory.high \
    /sys/fs/cgroup/*/memory.stat
for thread in /proc/[0-9]*/task/*; do
    read -r stat <"$thread/stat" || continue
    echo "$stat"
    cat "$thread/stack"
done
# The lab prints only the end of this log, so the summary comes last.
echo "Threads that are running (R) or blocked (D):"
grep -ho '^.*) [RD]' /proc/[0-9]*/task/*/stat
grep '' /proc/swaps /sys/block/*/inflight
