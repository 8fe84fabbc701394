"""From a launcher's variables to a process group: rendezvous, and the choice of a back end."""

from inspan.distributed.startup.groups import (
    destroy_process_group,
    init,
    init_process_group,
    new_group,
)

__all__ = ["destroy_process_group", "init", "init_process_group", "new_group"]
