"""Three suites in one job, since starting a job takes longer than any of them."""

from tests.distributed.hosts.crossing import *  # noqa: F403
from tests.distributed.ranks.behaviour import *  # noqa: F403
from tests.distributed.ranks.gradients import *  # noqa: F403
