#!/busybox sh
# The guest's first process: lays a scratch layer over the host's files, and makes that the root.
set -e
bb=/busybox
for module in /modules/*; do $bb insmod "$module"; done

share='-t 9p -o trans=virtio,version=9p2000.L,msize=512000'
$bb mkdir /host /scratch /guest
$bb mount $share,ro,cache=loose host /host
$bb mount -t tmpfs scratch /scratch
$bb mkdir /scratch/upper /scratch/work
$bb mount -t overlay -o lowerdir=/host,upperdir=/scratch/upper,workdir=/scratch/work root /guest

for entry in proc:proc sysfs:sys tracefs:sys/kernel/tracing debugfs:sys/kernel/debug bpf:sys/fs/bpf \
  cgroup2:sys/fs/cgroup devtmpfs:dev devpts:dev/pts tmpfs:dev/shm tmpfs:run; do
  $bb mkdir -p "/guest/${entry#*:}"
  $bb mount -t "${entry%:*}" "${entry%:*}" "/guest/${entry#*:}"
done
for tag in job out; do
  $bb mkdir /guest/run/$tag
  $bb mount $share $tag /guest/run/$tag
done
$bb ln -s /proc/self/fd /guest/dev/fd
for stream in 0:stdin 1:stdout 2:stderr; do $bb ln -s "fd/${stream%:*}" "/guest/dev/${stream#*:}"; done

exec $bb switch_root /guest /bin/bash /run/job/boot
