"""Comparing the ranks' settings through the store, before they have a process group."""

from torch.distributed import Store

from inspan.distributed.errors import BackendError


def gather_text(store: Store, topic: str, rank: int, size: int, text: str) -> list[str]:
    """All-gathers `text`. Each `topic` can be used only once in a store."""
    store.set(f"{topic}/{rank}", text)
    return [each.decode() for each in store.multi_get([f"{topic}/{peer}" for peer in range(size)])]


def register_rank(store: Store, rank: int, size: int) -> None:
    """Checks that this rank is unique, and that it has the world size of rank 0.

    A launcher's variables can be stale or set by hand, and so differ from host to host.
    """
    if store.add(f"present/{rank}", 1) > 1:
        raise BackendError(f"Two processes were told that they are rank {rank}. Check $RANK.")
    require_same(store, rank, "the number of ranks", size, "Check $WORLD_SIZE.")


def require_same(store: Store, rank: int, setting: str, value: object, advice: str) -> None:
    """Raises on a rank whose value is not that of rank 0."""
    if rank == 0:
        store.set(setting, str(value))
    elif (first := store.get(setting).decode()) != str(value):
        raise BackendError(
            f"On rank {rank}, {setting} is {value}, but on rank 0, {first}. {advice}"
        )
