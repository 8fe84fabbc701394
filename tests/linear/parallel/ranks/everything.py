"""Two suites in one job, since starting a job takes longer than either."""

from tests.linear.parallel.ranks.data_parallel import *  # noqa: F403
from tests.linear.parallel.ranks.split import *  # noqa: F403
