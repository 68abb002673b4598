import itertools
import json
import os
import re
import tracemalloc

import numpy as np
import pytest
import torch

from perfrecipes import embedding
from perfrecipes.embedding._directory import sparse
from perfrecipes.embedding._place import allocation

ROWS, DIMS, BUDGET = [200, 3000, 40_000, 60_000], [16, 16, 16, 64], 2_000_000
SKEWS = [1.0, 1.0, 1.05, 1.2]
BATCHES = list(
    zip(
        *(
            embedding.requests(n, batches=150, batch_size=256, alpha=a)
            for n, a in zip(ROWS, SKEWS, strict=True)
        ),
        strict=True,
    )
)


@pytest.fixture(scope="module")
def placed():
    return embedding.place(BATCHES, ROWS, DIMS, BUDGET, names=list("abcd"), warmup=30)


def test_a_placement_fits_and_its_figures_are_a_replays(placed):
    narrow, wide = placed.groups
    assert (list(narrow.on_device), list(narrow.cached), list(wide.cached)) == (
        ["a", "b"],
        ["c"],
        ["d"],
    )
    used = 3200 * 16 * 4
    for group, table in (narrow, 2), (wide, 3):
        replay = embedding.simulate([b[table] for b in BATCHES], ROWS[table], group.load_factor)
        assert group.fetched_bytes == pytest.approx(replay.per_batch[30:, 3].mean() * group.dim * 4)
        used += 4 * ROWS[table] + replay.sets * 32 * (group.dim * 4 + 16)
    assert 0.98 * BUDGET < used == placed.device_bytes <= BUDGET
    assert placed.uniform.device_bytes <= BUDGET
    assert placed.fetched_bytes < 0.8 * placed.uniform.fetched_bytes
    assert json.loads(json.dumps(placed.to_dict()))["groups"][0]["on_device"] == {
        "a": 200,
        "b": 3000,
    }


@pytest.mark.parametrize("budget", [500_000, 1_000_000, 4_000_000])
def test_the_knapsack_is_as_good_as_trying_everything(placed, monkeypatch, budget):
    monkeypatch.setattr(allocation, "_SIZES", 8)
    shapes = [allocation.Shape(rows, 4 * dim) for rows, dim in zip(ROWS, DIMS, strict=True)]
    curves = list(placed.curves.values())
    options = list(map(allocation._options, shapes, curves))

    def traffic(lines, limit):
        fits = sum(map(allocation.Shape.cost, shapes, lines)) <= limit
        return sum(map(dict.get, options, lines)) if fits else np.inf

    best = min(traffic(lines, 0.995 * budget) for lines in itertools.product(*options))
    assert traffic(allocation.allocate(shapes, curves, budget), budget) <= best < np.inf


@pytest.mark.parametrize("batches", [2, 5, 20, 60])
def test_a_short_log_names_two_budgets_that_work(batches):
    with pytest.raises(ValueError, match="too short to fill") as refusal:
        embedding.place(BATCHES[:batches], ROWS, DIMS, 10e6)
    found = re.findall(r"([\d,]+) bytes", str(refusal.value))
    filled, whole = (int(each.replace(",", "")) for each in found)
    assert embedding.place(BATCHES[:batches], ROWS, DIMS, filled).fetched_bytes > 0
    assert embedding.place(BATCHES[:batches], ROWS, DIMS, whole).fetched_bytes == 0


def test_budgets_at_both_ends():
    roomy = embedding.place(
        BATCHES[:3], ROWS, DIMS, 1e9, optimizer="rowwise_adagrad", precision="fp16"
    )
    assert (roomy.fetched_bytes, roomy.device_bytes) == (0, 2 * np.dot(ROWS, DIMS) + 4 * sum(ROWS))
    with pytest.raises(ValueError, match="4 bytes on the device for every row"):
        embedding.place(BATCHES, ROWS, DIMS, 400_000)
    with pytest.raises(ValueError, match="too short to fill"):
        embedding.place(BATCHES[:2], ROWS, DIMS, BUDGET)
    with pytest.raises(ValueError, match="multiples of 4"):
        embedding.place(BATCHES, ROWS, 10, BUDGET)
    with pytest.raises(ValueError, match="read twice"):
        embedding.place(iter(BATCHES), ROWS, DIMS, BUDGET)


def test_a_cache_that_has_seen_every_row_in_use_need_not_be_full():
    batches = list(np.random.default_rng(0).integers(500, size=(100, 256)))
    (group,) = embedding.place(batches, 100_000, 16, 1e6, warmup=50).groups
    assert group.replay.sets * 32 > 5000 and group.fetched_bytes == 0


def importable(name):
    is_pinned = os.environ.get("CI") and torch.__version__.startswith("2.13.")
    return __import__(name) if is_pinned else pytest.importorskip(name, exc_type=Exception)


@pytest.mark.slow
def test_fbgemm_builds_the_settings():
    importable("fbgemm_gpu")
    placed = embedding.place(
        BATCHES, ROWS, DIMS, BUDGET, names=["a\nraise", *"bcd"], precision="fp16"
    )
    source = placed.fbgemm_source().replace("ComputeDevice.CUDA", "ComputeDevice.CPU")
    for location in "Location.DEVICE", "Location.MANAGED_CACHING":  # the CPU build has neither
        source = source.replace(location, "Location.HOST")
    exec(source, made := {})
    assert made["width_64"].split_embedding_weights()[0].shape == (60_000, 64)


@pytest.mark.slow
def test_torchrecs_planner_sizes_caches_only_with_the_proposer_and_a_start():
    torchrec = importable("torchrec")
    from torchrec.distributed import planner
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.planner.proposers import EmbeddingOffloadScaleupProposer
    from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
    from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
    from torchrec.distributed.types import CacheParams

    rows, random = 200_000, np.random.default_rng(0)
    spans = {"narrow": 4000, "broad": 80_000}  # how many rows each table really uses
    batches = [[random.integers(span, size=4096) for span in spans.values()] for _ in range(60)]
    curves = {
        name: embedding.miss_curve([batch[n] for batch in batches], rows)
        for n, name in enumerate(spans)
    }

    def planned(start, proposer):
        constraints = {
            name: planner.ParameterConstraints(
                compute_kernels=["fused_uvm_caching"],
                sharding_types=["table_wise"],
                cache_params=CacheParams(
                    load_factor=start, stats=EmbeddingOffloadStats(**curve.torchrec_stats())
                ),
            )
            for name, curve in curves.items()
        }
        tables = [
            torchrec.EmbeddingBagConfig(
                name=n, embedding_dim=256, num_embeddings=rows, feature_names=[n]
            )
            for n in spans
        ]
        model = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        plan = planner.EmbeddingShardingPlanner(
            planner.Topology(1, "cuda", hbm_cap=150_000_000),
            batch_size=4096,
            storage_reservation=FixedPercentageStorageReservation(0.0),
            proposer=proposer,
            constraints=constraints,
        ).plan(torch.nn.Sequential(model), [EmbeddingBagCollectionSharder()])
        return [plan.plan["0"][name].cache_params.load_factor for name in spans]

    narrow, broad = planned(0.02, EmbeddingOffloadScaleupProposer())
    assert broad > 3 * narrow
    assert planned(0.02, None) == [0.02, 0.02]
    assert planned(None, EmbeddingOffloadScaleupProposer()) == [None, None]

    values, lengths = torch.tensor(np.concatenate(batches[0])), torch.ones(8192, dtype=torch.int64)
    jagged = torchrec.KeyedJaggedTensor(list(spans), values, lengths=lengths)
    assert (
        embedding.simulate([jagged], [rows] * 2).totals
        == embedding.simulate(batches[:1], [rows] * 2).totals
    )


@pytest.mark.parametrize("policy", ["lru", "lfu", "lru_locked"])
def test_sparse_state_changes_no_figure(monkeypatch, policy):
    def figures():
        replay = embedding.simulate([[*b[:3], [-1, 5]] for b in BATCHES[:40]], ROWS, 0.02, policy)
        return replay.per_batch.tolist(), embedding.miss_curve(BATCHES[:40], ROWS).to_dict()

    dense = figures()
    monkeypatch.setattr(sparse, "_SMALL", 0)
    assert figures() == dense


def test_a_tall_table_with_a_short_log_needs_little_state():
    batches = np.random.default_rng(0).integers(10**9, size=(10, 1000))
    tracemalloc.start()
    embedding.simulate(batches, 10**9, policy="lfu"), embedding.miss_curve(batches, 10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6


def test_the_search_is_finer_for_a_tall_table():
    batches = list(np.random.default_rng(0).integers(30_000, size=(60, 4000)))
    best = embedding.miss_curve(batches, 50_000_000, warmup=40).recommend(0.3)
    assert 15_000 < best.load_factor * 50_000_000 < 30_000


def test_uneven_sets_are_blamed_when_they_are_the_cause():
    batches = list(np.random.default_rng(0).integers(4096, size=(200, 512)))
    with pytest.raises(ValueError, match="uneven sets"):
        embedding.miss_curve(batches, 4096, warmup=100).recommend(0.01)
    with pytest.raises(ValueError, match="First-time"):
        embedding.miss_curve(batches[:5], 4096).recommend(0.01)
