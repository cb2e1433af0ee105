#!/bin/busybox sh
# The guest's first process. It has only busybox until the host's folders are mounted.
/bin/busybox mkdir -p /proc /sys /dev /tmp /etc /boot
/bin/busybox --install -s /boot
export PATH=/boot
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mkdir /dev/shm
for module in /modules/*; do insmod "$module"; done
number=0
while read -r folder; do
  mkdir -p "$folder"
  mount -t 9p -o ro,trans=virtio,cache=loose,msize=262144 "share$number" "$folder"
  number=$((number + 1))
done </shares
for folder in lib lib64; do ln -s "usr/$folder" "/$folder"; done
mkdir /etc/libibverbs.d
echo driver rxe >/etc/libibverbs.d/rxe.driver
echo 127.0.0.1 localhost >/etc/hosts
stty -onlcr
ulimit -l unlimited

# Both adapters have to be in the first network namespace, where Linux would deliver between them without the cable.
# Soft-RoCE names the interface that it sends from, so rules for that come before the local table.
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
{
  echo link set lo up
  echo link add end0 mtu 4200 up type veth peer name end1 mtu 4200
  echo link set end1 up
  echo rule add priority 2 table local
  echo rule delete priority 0
  for end in 0 1; do
    for subnet in 192.0.2 198.51.100; do
      echo address add "$subnet.$((end + 1))/24" dev "end$end"
      echo rule add priority 1 oif "end$end" to "$subnet.$((2 - end))" table "1$end"
    done
    echo route add default dev "end$end" table "1$end"
  done
} >/network
/usr/bin/ip -batch /network
for end in 0 1; do /usr/bin/rdma link add "rxe$end" type rxe netdev "end$end"; done

sh /command
echo "the guest's status is $?"
poweroff -f
