# Makes the hosts "near" and "far", which reach only each other, and runs the shell command $1.
# It runs in new user, mount and network namespaces, so the machine's own network stays as it is.
# If $ONE_NAME is set, both call themselves by that name.
set -e
mount -t tmpfs none /run
ip netns add near
ip netns add far
ip link add near0 netns near type veth peer name far0 netns far

set_up() {
    ip -n "$1" address add "$2/24" dev "${1}0"
    ip -n "$1" link set "${1}0" up
    ip -n "$1" link set lo up
    # As on Debian, a host's own name leads to its loopback interface.
    printf '127.0.0.1 localhost\n127.0.1.1 %s\n%s %s\n' "${ONE_NAME:-$1}" "$4" "$3" >"/run/$1.hosts"
}
set_up near 192.0.2.1 far 192.0.2.2
set_up far 192.0.2.2 near 192.0.2.1

# Libraries name folders in /tmp after the user, and this namespace's root may not be the real one.
mkdir /run/tmp
TMPDIR=/run/tmp exec sh -ec "$1"
