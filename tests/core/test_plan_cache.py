from concurrent.futures import ThreadPoolExecutor

from hypothesis import given
from hypothesis import strategies as st

from inspan.core.plan_cache import PlanCache, cached_plans


@given(st.lists(st.integers(1, 40), max_size=200))
def test_the_most_recently_used_plans_stay_within_the_capacity(uses):
    cache, recent = PlanCache(32, len), []
    for size in uses:
        assert (cache.get(size) or cache.add(size, "x" * size)) == "x" * size
        recent = [size, *(each for each in recent if each != size)]
        kept = sorted(cache._entries)
        assert kept == sorted(recent[: len(kept)])
        assert size in kept
        assert sum(kept) <= 32 or kept == [size]
        recent = recent[: len(kept)]


def test_nothing_is_evicted_below_the_capacity():
    cache = PlanCache(100)
    for key in range(100):
        cache.add(key, [key])
    assert [cache.get(key) for key in range(100)] == [[key] for key in range(100)]


def test_threads_get_the_same_plan_for_the_same_key():
    build = cached_plans(64)(lambda key: [key] * 1000)
    with ThreadPoolExecutor(4) as threads:
        plans = list(threads.map(build, [key % 50 for key in range(2000)]))
    assert len(set(map(id, plans))) == 50
