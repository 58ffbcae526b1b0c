# Brings up Soft-RoCE, runs the job's command, leaves its status in /run/job, and powers off.
# The lines before this one set `command`, `directory`, `modules`, PATH and, on a terminal, `size` and TERM.
export PATH HOME=/root LANG=C.UTF-8 OUT=/run/out
ulimit -l unlimited
echo localhost >/proc/sys/kernel/hostname
mkdir -p /lib/modules && mount --bind "$modules" /lib/modules
ip -batch - <<NETWORK
link set lo up
link add eth0 mtu 4200 type dummy
address add 192.0.2.1/24 dev eth0
link set eth0 up
NETWORK
rdma link add rxe0 type rxe netdev eth0 || exit
cd "$directory" || exit

# The command has a cgroup of its own, so that nothing it leaves behind holds its output open.
job=/sys/fs/cgroup/job
mkdir $job
port() { echo /dev/vport*p"$1"; }
if [[ $size ]]; then
  follow_size="while read -r size; do stty -F /dev/tty \$size; done <$(port 2) &"
  (echo 0 >$job/cgroup.procs && SHELL=/bin/bash exec script --quiet --return /dev/null \
    --command "stty $size; $follow_size exec $command") <>"$(port 1)" >&0 2>&0
else
  mkfifo /run/stdout /run/stderr
  cat /run/stdout >"$(port 1)" &
  cat /run/stderr >"$(port 2)" &
  (echo 0 >$job/cgroup.procs && eval "exec $command") </dev/null >/run/stdout 2>/run/stderr
fi
echo $? >/run/job/status
echo 1 >$job/cgroup.kill
wait
exec busybox poweroff -f
