"""Two hosts of one name, as two network namespaces that reach only each other."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from inspan.distributed import BackendError
from inspan.distributed.startup import rendezvous
from tests.distributed import jobs
from tests.distributed.jobs import PREAMBLE

pytestmark = pytest.mark.slow

APART = ["unshare", "--map-root-user", "--net", "--mount", "--uts", "sh", "-ec"]
NETWORK = """
mount -t tmpfs none /run
ip netns add far
ip link add near type veth peer name away netns far
ip address add 192.0.2.1/24 dev near; ip link set near up; ip link set lo up
ip -n far address add 192.0.2.2/24 dev away; ip -n far link set away up; ip -n far link set lo up
hostname twin
echo "127.0.1.1 twin" > /run/hosts; mount --bind /run/hosts /etc/hosts
"""
JOB = """
export WORLD_SIZE=2
RANK=1 ip netns exec far "$0" -c "$1" &
RANK=0 "$0" -c "$1"
wait $!
"""
RANK = f"""{PREAMBLE}
for port, own_name in (1001, "192.0.2.1"), (1002, "twin"):
    del os.environ["GLOO_SOCKET_IFNAME"]
    address = own_name if os.environ["RANK"] == "0" else "192.0.2.1"
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    world = dist.init(timeout=30)
    dist.all_reduce(total := torch.tensor(10 ** world.rank), group=dist.new_group())
    torch.distributed.all_reduce(total)
    print(f"{{total}} over {{os.environ['GLOO_SOCKET_IFNAME']}};")
    dist.destroy_process_group()
"""


def test_hosts_whose_own_name_leads_to_the_loopback_interface():
    if not shutil.which("unshare") or subprocess.run([*APART, NETWORK]).returncode:
        pytest.skip("needs iproute2, and the right to make namespaces")
    program = f"import os, sys; os.execvp('unshare', {[*APART, NETWORK + JOB]} + sys.argv[1:])"
    output = jobs.output_of(["-c", program, sys.executable, RANK], 1)
    assert (output.count("22 over near;"), output.count("22 over away;")) == (2, 2), output


def test_where_mpi_says_that_rank_0_is():
    def first_host(*answers):
        rounds = iter(answers)
        return rendezvous._first_host(SimpleNamespace(gather_text=lambda own: next(rounds)))

    assert first_host(["a 1", "a 1"]) == "127.0.0.1"
    assert first_host(["a 1", "a 1", "b 2"], ["a", "a", "b"]) == "a"
    assert first_host(["a 1", "a 2"], ["a", "a"], ["192.0.2.1", ""]) == "192.0.2.1"
    with pytest.raises(BackendError, match=r"Several hosts are named 'a'. Set \$MASTER_ADDR"):
        first_host(["a 1", "a 2"], ["a", "a"], ["", ""])
