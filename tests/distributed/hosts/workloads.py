"""Torch's own calls on the back end "inspan", and the engines on that group, in one job."""

from tests.distributed.hosts.crossing import check_sums_cross_the_link  # noqa: F401
from tests.distributed.ranks.engines import *  # noqa: F403
from tests.distributed.ranks.frameworks import check_ddp, check_fsdp2  # noqa: F401
from tests.distributed.ranks.torch_calls import *  # noqa: F403
