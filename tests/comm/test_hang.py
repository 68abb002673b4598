import gzip
import json
import os
import pickle
import random
import shutil
import subprocess
import sys

import pytest

from perfrecipes import Label, comm
from support import hangs
from support.hangs import Op


def blamed(hang):
    return {(finding.code, rank) for finding in hang.findings() for rank in finding.ranks}


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    "name, code, culprits",
    [("lock_gil", "never-arrived", [9, 14]), ("gpu_error", "stalled", [12, 14])],
)
def test_the_injected_faults_of_a_real_job(name, code, culprits, recorded, tmp_path, monkeypatch):
    if not recorded:
        monkeypatch.setenv("PERFRECIPES_DATA", str(tmp_path))
    hang = comm.example_hang(name)
    if recorded and hang.label.kind == "modelled":
        pytest.skip("the recording is out of reach")
    assert hang.culprits == culprits and blamed(hang) == {(code, rank) for rank in culprits}
    assert sorted([*culprits, *(r for wait in hang.waits for r in wait.ranks)]) == list(range(16))
    assert hang.plot().texts


@pytest.mark.parametrize(
    "lost, culprits", [([9], [14]), ([10], [9, 14]), ([3], [9, 14]), (range(8), [9, 14])]
)
def test_a_real_hang_with_dumps_lost(data, tmp_path, lost, culprits):
    ignored = shutil.ignore_patterns(*(f"_dump_{rank}" for rank in lost))
    hang = comm.diagnose_hang(
        shutil.copytree(data / "hangs/lock_gil", tmp_path / "d", ignore=ignored)
    )
    assert (hang.culprits, hang.missing) == (culprits, list(lost))
    # The all-to-all lacks a dump of either, and nothing tells guilty 9 from innocent 10.
    assert set(lost) & {9, 10} <= set(hang.suspects) <= set(lost)


@pytest.mark.parametrize("fault", ["none", "stops", "dies", "size", "gpu"])
@pytest.mark.parametrize("seed", range(40))
def test_a_fault_planted_anywhere_in_a_mesh(tmp_path, fault, seed):
    rng = random.Random(seed)
    groups, programs = hangs.job(
        *rng.choice([(1, 4, 1), (1, 3, 3), (2, 3, 4), (4, 1, 3), (3, 3, 1)])
    )
    rank = rng.choice(list(programs))
    calls, ahead = programs[rank], rng.choice([1, 3, 12])
    reductions = [i for i, op in enumerate(calls[:-1]) if op.peer is None]
    place = rng.choice(reductions) if fault in ("size", "gpu") else rng.randrange(len(calls))
    if fault in ("stops", "dies"):
        del calls[place:]
    elif fault == "size":
        calls[place] = calls[place]._replace(size=5)
    elif fault == "gpu":  # its peers get through the call, and it never reports so
        del calls[place + 1 :]
    done = hangs.run(groups, programs)
    done[rank] -= fault == "gpu"
    missing = [rank] * (fault == "dies")
    hang = comm.diagnose_hang(
        hangs.write(tmp_path, groups, programs, done, ahead, seed % 2, missing)
    )
    codes = {
        "stops": "never-arrived",
        "dies": "no-dump",
        "size": "mismatched-call",
        "gpu": "stalled",
    }
    assert blamed(hang) == ({(codes[fault], rank)} if fault != "none" else set())
    assert hang.culprits == [rank] * (fault != "none")


def diagnose(folder, groups, programs, **options):
    done = hangs.run(groups, programs)
    return comm.diagnose_hang(hangs.write(folder, groups, programs, done, **options))


def test_a_cycle_is_told_from_those_that_only_wait_for_it(tmp_path):
    groups = {"a": [0, 1, 2], "b": [0, 1, 2], "world": [0, 1, 2, 3]}
    a, b, last = (Op(name, "all_reduce") for name in groups)
    hang = diagnose(
        tmp_path, groups, {0: [a, b, last], 1: [b, a, last], 2: [a, b, last], 3: [last]}
    )
    assert blamed(hang) == {("wait-cycle", 1)}
    sends = {r: [Op("world", name, 1 - r) for name in ("send", "recv")] for r in (0, 1)}
    hang = diagnose(tmp_path, groups, sends | {2: [], 3: []})
    assert (hang.culprits, hang.findings()[0].code) == ([0, 1], "wait-cycle")


def test_a_receive_posted_early_is_no_cycle(tmp_path):
    groups = {"world": [0, 1, 2]}
    programs = {r: [Op("world", "recv", 1 - r), Op("world", "all_reduce")] for r in (0, 1)}
    assert blamed(diagnose(tmp_path, groups, programs | {2: []})) == {("never-arrived", 2)}


@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_a_piece_of_another_size_is_named(tmp_path, name):
    groups = {"world": [0, 1, 2, 3]}
    programs = {rank: [Op("world", name, size=5 if rank == 2 else 8)] for rank in range(4)}
    for path in hangs.write(tmp_path, groups, programs, {0: 0, 1: 1, 2: 1, 3: 1}).iterdir():
        dump = pickle.loads(path.read_bytes())
        # The root has every piece, and the others an empty placeholder.
        dump["entries"][0]["output_sizes"] = [[8]] * 4 if path.name.endswith("0") else [[0]]
        path.write_bytes(pickle.dumps(dump))
    hang = comm.diagnose_hang(tmp_path)
    assert blamed(hang) == {("mismatched-call", 2)}
    assert f"rank 2 issued {name} of 5 Float elements" in hang.findings()[0].message


def test_calls_in_flight_have_no_culprit(tmp_path):
    groups, programs = hangs.job(1, 4, 1)
    same = comm.diagnose_hang(hangs.write(tmp_path, groups, programs, dict.fromkeys(programs, 2)))
    assert not same.culprits and same.findings()[0].code == "stuck-collective"
    moving = hangs.write(tmp_path, groups, programs, {0: 0, 1: 4, 2: 4, 3: 4}, ahead=1)
    assert not comm.diagnose_hang(moving).culprits


def test_a_few_dumps_of_a_large_job_blame_nobody(tmp_path):
    groups, programs = hangs.job(1, 16, 1)
    del programs[9][2:]
    hang = diagnose(tmp_path, groups, programs, missing=range(3, 16))
    assert not hang.culprits and "too many dumps are missing" in repr(hang)


def test_the_members_of_a_finished_batch_are_not_pending(tmp_path):
    groups = {"world": [0, 1]}
    programs = {0: [Op("world", "send", 1)], 1: [Op("world", "recv", 0)]}
    for path in hangs.write(tmp_path, groups, programs, {0: 0, 1: 0}).iterdir():
        dump = pickle.loads(path.read_bytes())
        closing = {"profiling_name": "nccl:coalesced", "state": "completed", "retired": True}
        dump["entries"].append(dump["entries"][0] | closing)
        path.write_bytes(pickle.dumps(dump))
    assert not comm.diagnose_hang(tmp_path).waits


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_files_as_jobs_leave_them(tmp_path, cli):
    groups, programs = hangs.job(1, 8, 1)
    del programs[5][2:]
    folder = hangs.write(tmp_path / "dumps", groups, programs, hangs.run(groups, programs))
    files = [folder / f"nccl_trace_rank_{rank}" for rank in range(8)]
    (folder / "host1").mkdir()
    files[0].rename(folder / "host1" / "rank0_attempt3.pkl")
    files[1].write_bytes(gzip.compress(files[1].read_bytes()))
    files[2].write_text(json.dumps(pickle.loads(files[2].read_bytes())), "utf-16")
    (folder / "stderr_4.log").write_text("Watchdog caught a timeout")
    (folder / "config.json").write_text("{}")
    status, out, _ = cli("hang", folder, "--json", "--html", tmp_path / "r.html")
    assert (status, json.loads(out)["culprits"], json.loads(out)["missing"]) == (0, [5], [])
    assert "never-arrived" in (tmp_path / "r.html").read_text()
    live = Label.measured("my ranks")
    assert comm.diagnose_hang(folder).label.kind == "recorded"
    assert comm.diagnose_hang(folder, label=live).findings().label == live

    files[3].write_bytes(files[3].read_bytes()[:100])
    files[4].write_bytes(pickle.dumps({"entries": Payload(tmp_path / "ran")}))
    out = cli("hang", folder)[1]
    assert "rank_3 (it is cut off)" in out and "mkdir, which was refused" in out
    assert not (tmp_path / "ran").exists()
    shutil.copy(files[6], folder / "host1")
    for bad, cause in [(folder, "both dumps of rank 6"), (files[6], "is one file")]:
        status, _, error = cli("hang", bad)
        assert status == 2 and cause in error
    (tmp_path / "empty").mkdir()
    assert "holds no flight-recorder dump" in cli("hang", tmp_path / "empty")[2]


@pytest.mark.slow
def test_the_command_does_without_torch(tmp_path):
    groups, programs = hangs.job(1, 2, 1)
    hangs.write(tmp_path, groups, programs, hangs.run(groups, programs))
    script = f"import sys; from perfrecipes._cli import main; main(['hang', {str(tmp_path)!r}]); "
    done = subprocess.run(
        [sys.executable, "-c", script + "assert 'torch' not in sys.modules"], capture_output=True
    )
    assert done.returncode == 0 and b"No culprit" in done.stdout
