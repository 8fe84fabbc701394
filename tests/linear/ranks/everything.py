"""Two suites in one job, since starting a job takes longer than either."""

from tests.linear.ranks.data_parallel import *  # noqa: F403
from tests.linear.ranks.split import *  # noqa: F403
