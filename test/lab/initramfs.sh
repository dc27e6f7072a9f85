#!/busybox sh
# Joins the two disks into one file system. What is written goes to the second, which is made for each run.
set -e
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mkdir -p /system /payload /merged
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 -o ro /dev/vda /system
/busybox mount -t ext4 -o noatime /dev/vdb /payload
/busybox mkdir /payload/.changes /payload/.work
/busybox mount -t overlay -o lowerdir=/system,upperdir=/payload/.changes,workdir=/payload/.work root /merged
/busybox mkdir /merged/lab
/busybox mount -o move /payload /merged/lab
/busybox mount -o move /dev /merged/dev
exec /busybox switch_root /merged /bin/sh /lab/checkout/test/lab/init.sh
