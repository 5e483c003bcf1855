"""Hit rates are counts, not timings, so they are the same on every run."""

import pytest

from benchmarks.eviction import recorded, served_by_lru, served_by_preheat, synthetic


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capacity", "lru", "least"), [(2000, 0.054, 0.10), (6000, 0.139, 0.18), (20_000, 0.288, 0.30)]
)
def test_recorded_conversations(test_data, capacity, lru, least):
    traffic = recorded(test_data)
    assert served_by_lru(traffic, capacity) == pytest.approx(lru, abs=5e-4)
    assert served_by_preheat(traffic, capacity) >= least


@pytest.mark.slow
@pytest.mark.parametrize("traffic", [pytest.param(traffic, id=name) for name, traffic in synthetic()])
def test_other_traffic_keeps_up_with_lru(traffic):
    assert served_by_preheat(traffic, 1500) >= served_by_lru(traffic, 1500) - 0.002
