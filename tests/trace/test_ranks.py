import gc
import json
import random
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from perfrecipes import trace
from perfrecipes.trace._sources import job_reading
from support.jobs import ELEMENTS, LAYERS, MOVE, STEPS, write_job
from support.kineto import event, launched, text


def stragglers(ranks):
    return [finding for finding in ranks.findings() if finding.code == "straggler"]


@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_a_slow_gpu_anywhere_in_a_mesh_with_any_clocks(tmp_path, seed, metadata):
    rng = random.Random(seed)
    dp, tp = rng.choice([(2, 1), (8, 1), (1, 4), (2, 2), (4, 2), (2, 4)])
    slow, size = rng.randrange(dp * tp), dp * tp
    offsets = {rank: rng.choice([0, 700, -4000, 9e6]) * (seed % 2) for rank in range(1, size)}
    job = {"offsets": offsets, "metadata": metadata, "seed": seed}
    ranks = trace.load(write_job(tmp_path, dp, tp, {slow: 300}, **job))
    (found,) = stragglers(ranks)
    assert found.ranks == (slow,) and "gemm" in found.message
    assert found.cost == pytest.approx(300 * LAYERS * STEPS, rel=0.1)
    arrivals = ranks.arrivals()
    assert arrivals.unmatched == 0
    if metadata or 1 in (dp, tp):  # or else groups in lockstep cannot be told from one
        assert len(arrivals.collectives) == STEPS * (LAYERS * dp * (tp > 1) + tp * (dp > 1))
    for rank, offset in offsets.items():
        assert arrivals.offsets_ns[rank] == pytest.approx(1000 * offset, abs=30_000)
    assert not stragglers(trace.load(write_job(tmp_path, dp, tp, **job)))


def test_waiting_moving_and_bandwidth(tmp_path):
    ranks = trace.load(write_job(tmp_path, 4, idle={2: 2000}))
    for each in ranks.arrivals().collectives:
        assert (each.kind, each.last, each.nbytes) == ("all_reduce", 2, 4 * ELEMENTS)
        assert each.waiting_ns == pytest.approx(2e6, rel=0.03)
        assert each.moving_ns == pytest.approx(1000 * MOVE, rel=0.03)
        assert each.bus_bandwidth == pytest.approx(1.5 * each.nbytes / (MOVE * 1e-6), rel=0.03)
    assert (
        "idle" in stragglers(ranks)[0].message and "in load batch" in stragglers(ranks)[0].message
    )
    assert ranks.plot().collections


def test_one_finding_stands_for_all_ranks(tmp_path):
    slow = dict.fromkeys(range(8, 16), 400)
    found = trace.load(write_job(tmp_path, 32, slow=slow)).findings()
    assert [finding.code for finding in found] == ["straggler", "exposed-communication"]
    assert sorted(found[0].ranks) == list(slow)
    assert "on ranks 0–7, 16–31" in str(found[1])


@pytest.mark.parametrize("recorded", [True, False])
def test_the_real_dlrm_step(recorded, tmp_path, monkeypatch):
    if not recorded:
        monkeypatch.setenv("PERFRECIPES_DATA", str(tmp_path))
    ranks = trace.example_ranks()
    (found,) = stragglers(ranks)
    assert found.rank == 7 and "recording had not begun" in found.message
    if ranks.summary().label.kind == "recorded":
        first, *_ = collectives = ranks.arrivals().collectives
        assert [each.last for each in collectives].count(7) == 5 and len(collectives) == 8
        assert (first.kind, first.nbytes) == ("all_to_all", 6144 * 4)
        assert first.waiting_ns == pytest.approx(7.6e6, rel=0.01)
        # Its kernels are named SendRecv, and only the labels around their launches say more.
        counts = {kind: each["count"] for kind, each in ranks[7].summary().collectives.items()}
        assert counts == {"all_to_all": 5, "all_reduce": 3}
        assert "in 5 all_to_all calls" in " ".join(each.message for each in ranks.findings())


def test_a_late_start_of_the_profiler_is_no_straggler(tmp_path):
    for rank, start in enumerate([0, 0, 50_000]):
        events = launched(start, start + 5, 50_200 - start, "ncclKernel_AllReduce")
        (tmp_path / f"rank{rank}.json").write_text(text(events))
    ranks = trace.load(tmp_path)
    assert ranks.arrivals().collectives[0].last == 2 and not stragglers(ranks)


def profile_live(rank, folder, tp, slow):
    import torch
    import torch.distributed as dist
    from torch.profiler import profile, record_function

    group = dist.new_subgroups(tp)[0]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    for name, pause in ("slow", 0.1), ("balanced", 0):
        with profile(record_shapes=True) as profiler:
            for _ in range(5):
                with record_function("load batch"):
                    time.sleep(0.05 + pause * (rank == slow))
                dist.all_reduce(torch.ones(8), group=group)
                model(torch.ones(64)).sum().backward()
        (folder / name).mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / name / f"{rank}.json"))


@pytest.mark.slow
@pytest.mark.parametrize("tp, slow", [(4, 1), (2, 3)])
def test_live_gloo_ranks(tmp_path, tp, slow):
    from perfrecipes import comm

    comm.run_ranks(lambda rank: profile_live(rank, tmp_path, tp, slow), 4, timeout=120)
    (found,) = stragglers(trace.load(tmp_path / "slow"))
    assert found.rank == slow and "in load batch" in found.message
    assert not stragglers(trace.load(tmp_path / "balanced"))
    shifted = json.loads((tmp_path / "slow/2.json").read_text())
    shifted["baseTimeNanoseconds"] -= 50_000_000
    (tmp_path / "slow/2.json").write_text(json.dumps(shifted))
    (again,) = stragglers(trace.load(tmp_path / "slow"))
    assert again.rank == slow and again.cost == pytest.approx(found.cost, rel=0.25)


@pytest.mark.parametrize("unfinished", [None, 1])
def test_a_steady_lag_between_two_groups_is_not_taken_for_a_clock(tmp_path, unfinished):
    """Rank 3 is 100 ms late to its pair's call. Rank 2's clock is 50 ms behind."""
    for rank in range(4):
        events, pair = [], rank // 2
        for step in range(5):
            zero = 1e6 + 200_000 * step - 50_000 * (rank == 2)
            paired = zero + 100_000 * pair + 1000
            calls = [
                (8, zero + 100_000 * (rank == 3), paired),
                (64, paired + 100, zero + 110_000 + 300 * step * (rank == 2)),
            ]
            for size, start, end in calls:
                shapes = {"Input Dims": [[size]], "Input type": ["float"]}
                events.append(
                    {"ph": "X", "cat": "user_annotation", "name": "gloo:all_reduce", "args": shapes}
                    | {"pid": 1, "tid": 1, "ts": start, "dur": end - start}
                )
        if rank == unfinished:  # as the profiler writes a call that ends just as it stops
            events[-1]["args"] = {"finished": False}
        groups = [
            {"pg_name": "0", "pg_desc": "default_pg", "ranks": [0, 1, 2, 3]},
            {"pg_name": str(1 + pair), "pg_desc": "undefined", "ranks": [2 * pair, 2 * pair + 1]},
        ]
        job = {"backend": "gloo", "rank": rank, "world_size": 4, "pg_config": groups}
        file = {"distributedInfo": job, "traceEvents": events}
        (tmp_path / f"{rank}.json").write_text(json.dumps(file))
    ranks = trace.load(tmp_path)
    assert ranks.arrivals().offsets_ns[2] == pytest.approx(-50e6, abs=2e6)
    assert [each.rank for each in stragglers(ranks)] == [3]
    assert ranks.arrivals().unmatched == 0


def slowest(path, **options):
    return stragglers(trace.load(path, **options))[0].rank


@pytest.mark.parametrize(
    "layout", ["iteration_{}/rank{{}}_trace.json", "host_{{}}.17{:03}.pt.trace.json"]
)
def test_the_last_whole_cycle_is_read(tmp_path, layout, cli):
    for slow, step in enumerate([5, 10, 100]):
        path = tmp_path / layout.format(step)
        write_job(path.parent, 4, slow={slow: 500}, name=path.name)
    assert (slowest(tmp_path), slowest(tmp_path, cycle=0)) == (2, 0)
    Path(str(path).format(3)).unlink()
    assert slowest(tmp_path) == 1
    out = cli("trace", tmp_path, "--cycle", -1)[1]
    assert "Read profiler cycle 2 of 0–2" in out and "No trace of rank 3" in out
    assert "numbered from 0 to 2" in cli("trace", tmp_path, "--cycle", 3)[2]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive(tmp_path, kind, monkeypatch):
    write_job(tmp_path / "job/iteration_1", 3, slow={1: 500})
    archive = Path(shutil.make_archive(tmp_path / "traces", kind, tmp_path, "job"))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert slowest(archive) == 1
    one = trace.load(archive)[2]
    gc.collect()
    one.save(tmp_path / "saved.json")
    assert trace.load(tmp_path / "saved.json").rank == 2
    del one
    gc.collect()
    assert not list(scratch.iterdir())
    archive.write_bytes(archive.read_bytes()[:40])
    with pytest.raises(ValueError, match="cut off or damaged"):
        trace.load(archive)


@pytest.mark.parametrize("count", [2, 4])
def test_a_shells_list_of_files(tmp_path, cli, count):
    files = sorted(write_job(tmp_path / "job", count, slow={1: 500}).iterdir())
    report, plot = tmp_path / "r.html", tmp_path / "p.png"
    data = json.loads(cli("trace", *files, "--json", "--html", report, "--plot", plot)[1])
    assert (data["findings"][0]["code"], data["findings"][0]["rank"]) == ("straggler", 1)
    assert len(data["ranks"]) == count and len(data["arrivals"]["collectives"]) == STEPS
    assert "bus bandwidth" in report.read_text() and ("diff" in data) == (count == 2)
    if count > 2:
        assert data == trace.load(files).to_dict()


def test_a_servers_trace_and_a_cut_off_file_are_named(tmp_path, cli):
    write_job(tmp_path, 4, slow={1: 500})
    (tmp_path / "frontend.pt.trace.json").write_text(text([event("cpu_op", "aten::empty", 0, 3)]))
    cut = tmp_path / "rank3_trace.json"
    cut.write_bytes(cut.read_bytes()[:2000])
    status, out, error = cli("trace", tmp_path)
    assert status == 0 and "rank3_trace.json is cut off" in error
    assert "frontend.pt.trace.json" in out and "No trace of rank 3" in out and "on rank 1" in out


@pytest.mark.slow
def test_workers_read_what_one_process_does(tmp_path, monkeypatch):
    alone = trace.load(write_job(tmp_path, 4, slow={1: 500})).to_dict()
    monkeypatch.setattr(job_reading, "_WORTH_WORKERS", 0)
    monkeypatch.chdir(tmp_path)
    assert trace.load(".").to_dict() == alone


def test_cycles_are_lined_up_when_a_ranks_first_is_lost(tmp_path):
    for slow in range(3):
        write_job(tmp_path, 4, slow={slow: 500}, name=f"host_{{}}.17000000{slow}0.pt.trace.json")
    (tmp_path / "host_1.1700000000.pt.trace.json").unlink()
    assert (slowest(tmp_path), slowest(tmp_path, cycle=1)) == (2, 1)


def test_waiting_with_no_straggler_is_noted(tmp_path):
    ranks = trace.load(write_job(tmp_path, 4, slow=dict.fromkeys(range(3), 1000)))
    assert not stragglers(ranks) and "no straggler stands out" in repr(ranks)


@pytest.mark.parametrize("absent", [1, 2])
def test_no_rank_is_blamed_in_place_of_one_that_has_no_trace(tmp_path, absent):
    write_job(tmp_path, 4, idle={2: 20_000, 3: 8000})
    for file in list(tmp_path.iterdir()):
        if trace.load(file).rank == absent:
            file.unlink()
    ranks = trace.load(tmp_path)
    first = ranks.findings()[0]
    assert f"no trace of rank {absent}" in first.message
    assert (first.code, first.rank) == (
        ("straggler", 2) if absent == 1 else ("missing-ranks", None)
    )
    assert {each.bus_bandwidth for each in ranks.arrivals().collectives} == {None}


@pytest.mark.parametrize(
    ("written", "size", "ranks"),
    [
        ("[0, 2]", 2, (0, 2)),
        ("[0, 8, 16, ..., 504]", 64, tuple(range(0, 512, 8))),
        ("[0, 1, 8, 9, ..., 505]", 128, None),
    ],
)
def test_an_on_demand_trace_writes_a_groups_ranks_as_text(tmp_path, written, size, ranks):
    groups = [{"pg_name": "1", "pg_size": size, "ranks": written}, {"pg_name": "2", "ranks": [0]}]
    info = {"rank": 0, "pg_config": groups}
    (tmp_path / "t.json").write_text(text(launched(0, 5, 10), distributedInfo=info))
    found = {group.name: group.ranks for group in trace.load(tmp_path / "t.json")._groups}
    assert (found.get("1"), found["2"]) == (ranks, (0,))


def test_a_missing_rank_that_came_just_after_a_late_one_may_have_cost_more(tmp_path):
    write_job(tmp_path, 4, idle={2: 6000, 3: 4000})
    (tmp_path / "rank2_trace.json").unlink()
    found = trace.load(tmp_path).findings()
    assert found[0].code == "missing-ranks"
    assert "straggler" not in {each.code for each in found}
