import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from perfrecipes import embedding
from perfrecipes.embedding._directory import kernels, reference
from perfrecipes.embedding._directory.cache import POLICIES, sets_for


@pytest.fixture(scope="module")
def vectors():
    with open(__file__.replace("test_simulate.py", "cache_vectors.json")) as file:
        return json.load(file)


def test_fbgemms_hashes_and_way_orders(vectors):
    for case in vectors["hash"]:
        for set_of in (reference.set_of, kernels.set_of):
            assert set_of(case["id"], case["sets"]) == case["set"]
    for case in vectors["way_order"]:
        assert reference.ranked(case["keys"]) == case["order"]
    assert list(embedding.COUNTERS) == vectors["counter_order"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("kind", [embedding.Cache, reference.ReferenceCache])
def test_fbgemms_own_run(vectors, policy, kind):
    run, expected = vectors["trace"], vectors["trace"][policy]
    kept = slice(5, 6) if policy == "lfu" else slice(6)  # its LFU fills only the last counter
    cache, locked = kind(run["total_rows"], run["sets"], 32, policy), None
    for ids, counters, locations in zip(
        run["batches"], expected["counters"], expected["locations"], strict=True
    ):
        found = cache.prefetch(ids)
        assert (list(found[0][kept]), list(found[1])) == (counters[kept], locations)
        if locked is not None:
            cache.release(locked)
        locked = found[1]
    assert list(cache.tags) == expected["final_tags"]
    replay = embedding.simulate(run["batches"], run["total_rows"], policy=policy, sets=run["sets"])
    assert replay.per_batch[:, kept].tolist() == [row[kept] for row in expected["counters"]]


@settings(derandomize=True, deadline=None, max_examples=250, database=None)
@given(
    st.sampled_from(POLICIES),
    st.sampled_from([1, 2, 4, 32, 64]),
    st.integers(1, 5),
    st.integers(1, 400),
    st.lists(st.integers(0, 150), min_size=1, max_size=8),
)
def test_fast_equals_plain(policy, ways, sets, rows, sizes):
    rng = np.random.default_rng(sizes)
    fast = embedding.Cache(rows, sets, ways, policy)
    plain = reference.ReferenceCache(rows, sets, ways, policy)
    locked = np.empty(0, np.int64)
    for size in sizes:
        ids, before = (rng.random(size) ** 2 * (rows + 1)).astype(int), fast.tags.copy()
        found = fast.prefetch(ids)
        assert (found.counters.tolist(), found.locations.tolist()) == plain.prefetch(ids.tolist())
        assert fast.tags.tolist() == plain.tags
        assert np.array_equal(fast.lookup(ids), found.locations)
        assert np.array_equal(before[found.lines], found.evicted)
        before[found.lines] = found.inserted
        assert np.array_equal(before, fast.tags)
        if policy == "lru":  # conflicts are each set's overflow, whatever came before
            crowds = np.bincount(fast.set_of(np.unique(ids[ids < rows])), minlength=sets)
            assert found.counters[4] == np.maximum(crowds - ways, 0).sum()
        fast.release(locked)
        plain.release(locked.tolist())
        locked = found.locations


def test_the_retail_stream(retail):
    replay = embedding.simulate(iter(retail), rows=4070, load_factor=0.2)
    assert (replay.sets, replay.totals) == (26, [810, 541_909, 391_796, 171_822, 8_256, 10_793])
    assert embedding.simulate(retail, rows=4070, policy="lfu").totals[5] == 181_233


def test_load_factor_one_does_not_hold_the_table():
    assert sets_for(100_000, 1.0) == 3125
    assert embedding.simulate([np.arange(100_000)], 100_000, 1.0).totals[4] == 7057


def test_tables_share_one_cache_and_one_sentinel():
    two = [(torch.tensor([[1, 2], [2, -1]]), np.array([0, 49, -5], np.int8)), ([], [0])]
    one = [[1, 2, 2, -1, 10, 59, -1], [10]]
    several = embedding.simulate(two, rows=[10, 50], sets=1, ways=2)
    assert several.per_batch.tolist() == [[1, 7, 5, 4, 2, 2], [1, 1, 1, 1, 0, 0]]
    assert several.totals == embedding.simulate(one, rows=60, sets=1, ways=2).totals
    assert embedding.simulate([], rows=5).totals == 6 * [0]


def test_progress_goes_to_standard_error(capsys):
    embedding.simulate([[1]], rows=5)
    assert capsys.readouterr().err == ""
    embedding.simulate([[1]], rows=5, progress=True)
    assert "batches" in capsys.readouterr().err


def test_bad_input_says_where():
    for arguments, message in [
        ({"batches": [[1], [2, 99]]}, "batch 1: id 99 at position 1 is beyond 10 rows"),
        ({"batches": [[1.5]]}, "batch 0: ids must be integers"),
        ({"batches": np.arange(4)}, "one array a batch"),
        ({"rows": [5, 5]}, "one array for each of 2 tables"),
        ({"rows": 0}, "rows must be a positive integer"),
        ({"ways": 3}, "power of two"),
        ({"policy": "fifo"}, "not 'fifo'"),
        ({"load_factor": float("nan")}, "positive share"),
        ({"load_factor": 0.5, "sets": 2}, "not both"),
        ({"rows": 10**15}, "more than FBGEMM can address"),
    ]:
        with pytest.raises(ValueError, match=message):
            embedding.simulate(**{"batches": [[1]], "rows": 10} | arguments)


def test_without_numba_it_warns_and_gives_the_same_answer_and_never_loads_torch():
    code = """import sys; sys.modules["numba"] = None
from perfrecipes import embedding
print(embedding.simulate([range(99), range(50)], 99, sets=2).totals, "torch" in sys.modules)"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (
        result.stdout == f"{embedding.simulate([range(99), range(50)], 99, sets=2).totals} False\n"
    )
    assert "pip install numba" in result.stderr and "overflow" not in result.stderr


def test_ids_that_count_from_one_are_refused():
    with pytest.raises(ValueError, match="run from 1 to 10"):
        embedding.simulate([np.array([1, 10, 10])], rows=10)
