"""Which transport the ranks of one host take, and data that spans its rounds."""

import pytest

from tests.distributed import jobs
from tests.distributed.jobs import PREAMBLE

pytestmark = pytest.mark.slow

SHOW = f"{PREAMBLE}print(dist.init('gloo')._communicator.host().name)"
# Every rank can make all ranks' data, so plain torch is the oracle.
RANDOM_SIZES = f"""{PREAMBLE}
import random
from inspan.distributed.transports import shared_memory
shared_memory._SLOT_BYTES, shared_memory._MAX_REDUNDANT_BYTES = 512, 256
world, draw = dist.init("gloo", timeout=30), random.Random(0).randrange
assert world._communicator.host().name == "shared memory"
rank, ranks = world.rank, range(world.size)
for turn in range(150):
    torch.manual_seed(turn)
    rows = torch.randint(-99, 99, (world.size, draw(1, 400)), dtype=torch.int32)
    dist.all_reduce(total := rows[rank].clone())
    dist.all_gather_single(gathered := torch.empty_like(rows), rows[rank])
    dist.broadcast(copy := rows[rank].clone(), root := draw(world.size))
    assert total.equal(rows.sum(0).int()) and gathered.equal(rows) and copy.equal(rows[root])
    parts = [[torch.rand(draw(2) * draw(300)) for _ in ranks] for _ in ranks]
    dist.all_to_all(received := [torch.empty_like(each[rank]) for each in parts], parts[rank])
    assert all(got.equal(each[rank]) for got, each in zip(received, parts))
    texts = ["é" * draw(600) for _ in ranks]
    assert world._communicator.host().gather_text(texts[rank]) == texts
"""


@pytest.mark.parametrize(("declining", "name"), [("", "shared memory"), ("1", "gloo")])
def test_it_is_taken_unless_any_rank_declines(declining, name):
    decline = f"import os\nif os.environ['RANK'] == {declining!r}:\n"
    decline += "    os.environ['INSPAN_NO_SHARED_MEMORY'] = '1'\n"
    assert jobs.output_of(["-c", decline + SHOW], 2).splitlines() == [name] * 2


@pytest.mark.parametrize("size", [2, 3])
def test_seeded_sizes_across_many_rounds(size):
    jobs.output_of(["-c", RANDOM_SIZES], size)
