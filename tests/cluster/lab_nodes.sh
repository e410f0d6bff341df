#!/bin/sh
# In the lab's kernel: run whatever the tests send over the tap device, which only their namespace has.
set -eu
. tests/cluster/network.sh
# The nodes share this kernel, and one udev would act on the disks of all.
[ "$HEADROOM_LAB_PROFILE" = bare ] || udevadm control --exit
exec socat -t 3600 TCP-LISTEN:7000,bind=192.0.2.130,fork EXEC:sh,nofork,stderr
