#!/bin/sh
# The lab's first process: runs the command in /lab/command, whose words end in NUL, and stops the machine.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t cgroup2 cgroup /sys/fs/cgroup
mkdir -p /dev/pts /dev/shm /lab/tmp
mount -t devpts pts /dev/pts
mount -t tmpfs shm /dev/shm
mount --bind /lab/tmp /tmp
mount --bind /lab/tmp /var/tmp
ln -s /proc/self/fd /dev/fd
ip link set lo up
ldconfig /lab/lib
modprobe --all kvm-amd ublk_drv tun veth

cd /lab/checkout && xargs --null --exit --arg-file=/lab/command env
echo $? >/lab/status

# Not a plain sync, which would wait for any FUSE mount that a test left behind.
sync --file-system /lab
echo b >/proc/sysrq-trigger
