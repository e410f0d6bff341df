# In the lab's kernel: reach the API server through the tap device.
ip link set lo up
ip address add 192.0.2.130/25 dev vec0
ip link set vec0 up
ip route add 192.0.2.1 via 192.0.2.129
