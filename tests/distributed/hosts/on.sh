# on.sh HOST COMMAND: runs a shell command on a host of network.sh, as ssh would.
host=$1
shift
exec ip netns exec "$host" unshare --uts sh -ec "
hostname ${ONE_NAME:-$host}
mount --bind /run/$host.hosts /etc/hosts
unset GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME FI_TCP_IFACE FI_SOCKETS_IFACE UCX_TLS
$*"
