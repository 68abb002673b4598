"""Programs with one planted fault, and their healthy neighbours."""

import random
from collections import deque

import pytest

from perfrecipes import memory
from perfrecipes._step.allocator import Settings
from support.snapshots import GIB, MIB, Program, codes, forward, loop


def training(steps, keep=lambda program, step: None, size=lambda step: 8 * MIB):
    program = Program()
    for step in range(steps):
        program.free(program.step(size(step)))
        keep(program, step)
    return program


def pinned(stream=0, pool=0):
    """A small tensor that outlives a large one keeps its segment."""
    program = Program()
    program.free(program.new(10 * GIB, loop(1), stream, pool))
    program.new(2 * MIB, loop(2), stream, pool)
    program.new(7 * GIB, loop(3))
    return program


def test_a_full_card_is_told_what_fills_it_and_no_setting():
    found = training(1, size=lambda step: 2 * GIB + 3 * MIB).snapshot(15 * GIB)
    (finding,) = found.findings()
    assert (finding.code, finding.source, found.fits) == ("full", "model.py:12", False)
    assert "activations" in finding.message and "model.py:11" in finding.message
    assert "expandable" not in finding.message
    again = found.replay()
    assert (again.fits, again.peak_reserved) == (False, found.peak_reserved)
    assert not found.replay(expandable_segments=True).fits
    roomy = found.replay(gpu="H100")
    assert roomy.fits and any("may need more" in note for note in roomy.notes)


def test_fragmentation_has_a_remedy_that_the_replay_confirms():
    program = Program()
    program.free(*(large := [program.new(GIB, loop(1)) for _ in range(10)]))
    for line in range(len(large)):
        program.new(600 * MIB, loop(10 + line))
    program.new(2 * GIB, loop(3))
    found = program.snapshot(11 * GIB)
    (finding,) = found.findings()
    assert (finding.code, finding.cost, finding.source) == ("fragmented", 4240 * MIB, "train.py:3")
    assert "expandable_segments:True a replay of the allocations gets past" in finding.message
    assert found.replay(expandable_segments=True).fits and found.replay(max_split_size_mb=512).fits
    assert codes(program.snapshot(11 * GIB, Settings(expandable=True))) == []


def test_a_little_unused_memory_is_the_cause_if_the_same_level_has_fitted_before():
    program = Program()
    program.new(30 * GIB, loop(1))
    program.free(program.new(GIB, loop(2)))
    program.free(*[program.new(300 * MIB, loop(3)) for _ in range(3)][::2])
    program.new(600 * MIB, loop(4))
    assert codes(program.snapshot(31 * GIB + 100 * MIB)) == ["fragmented"]


@pytest.mark.parametrize(
    ("where", "code"), [({"stream": 7}, "other-stream"), ({"pool": 1}, "graph-pool")]
)
def test_memory_that_another_stream_or_a_graph_holds(where, code):
    (finding,) = pinned(**where).snapshot(16 * GIB).findings()
    assert (finding.code, finding.cost) == (code, 10 * GIB - 2 * MIB)
    assert "a replay of the allocations gets past" in finding.message


def test_a_pool_is_found_by_its_segments_where_events_do_not_name_it():
    data = pinned(pool=1).data(16 * GIB)
    for event in data["device_traces"][0]:
        del event["pool_id"]
    assert codes(memory.load(data)) == ["graph-pool"]


def test_blocks_that_wait_for_another_stream():
    program = Program()
    program.free(*[program.new(GIB, loop(line)) for line in range(1, 8)])
    data = program.data()
    trace = data["device_traces"][0]
    trace[:] = (event for event in trace if event["action"] != "free_requested")
    for place in [n for n, event in enumerate(trace) if event["action"] == "alloc"][::-1]:
        trace.insert(place + 1, trace[place] | {"action": "free_requested"})
    found = memory.load(data)
    assert found.peak_requested == 7 * GIB
    (finding,) = found.findings()
    assert (finding.code, finding.cost) == ("other-stream", 6 * GIB)
    assert "record_stream. Then a replay of the allocations reserves 1.0 GiB" in finding.message


def test_one_huge_request():
    program = training(1)
    program.new(200 * GIB, forward(77))
    (finding,) = program.snapshot(79 * GIB).findings()
    assert (finding.code, finding.cost, finding.source) == (
        "huge-request",
        200 * GIB,
        "model.py:77",
    )


def test_another_process_is_named_only_if_the_card_is_known():
    program = training(1, size=lambda step: 2 * GIB)
    assert codes(program.snapshot(15 * GIB)) == ["full"]
    (finding,) = program.snapshot(15 * GIB, gpu="H100").findings()
    assert finding.code == "other-process" and finding.cost == pytest.approx(63 * GIB, rel=0.01)


def test_a_failure_that_the_program_got_past_is_no_finding():
    data = training(6).data()
    failed = {"action": "oom", "size": 30 * GIB, "stream": 0, "device_free": GIB, "frames": []}
    data["device_traces"][0].insert(5, failed)
    found = memory.load(data)
    assert found.fits and codes(found) == []
    assert "The program went on after 1 request that failed." in found.notes


def test_the_owners_at_a_failure_are_found_after_the_error_has_freed_them():
    program = Program()
    blocks = [program.new(4 * GIB, forward(9)) for _ in range(3)]
    program.free(*blocks)
    data = program.data()
    failed = {"action": "oom", "size": 4 * GIB, "stream": 0, "device_free": GIB, "frames": []}
    data["device_traces"][0].insert(6, failed)
    found = memory.load(data)
    assert codes(found) == ["full"] and found.capacity == 13 * GIB
    assert dict(found.by("line", at="failure")) == {"model.py:9": 12 * GIB}
    assert dict(found.by("line", at="end")) == {}


def leak(program, step):
    program.new(5 * MIB, loop(44))


@pytest.mark.parametrize("kept", [None, 400])
def test_a_leak_has_its_line_its_rate_and_its_end(kept):
    data = training(30, leak).data()
    if kept:
        del data["device_traces"][0][:-kept]
    found = memory.load(data, gpu="T4")
    (finding,) = found.findings()
    assert (finding.code, finding.cost, finding.source) == ("growing", 5 * MIB, "train.py:44")
    left = (found.capacity - found.peak_requested) // (5 * MIB)
    assert f"after about {left:,} more steps" in finding.message


def test_a_leak_comes_before_the_full_card_that_it_caused():
    assert codes(training(300, leak).snapshot(GIB)) == ["growing", "full"]


@pytest.mark.parametrize(("steps", "every"), [(13, 3), (36, 3), (200, 25)])
def test_a_leak_that_comes_only_now_and_then(steps, every):
    found = training(steps, lambda program, step: step % every or leak(program, step)).snapshot()
    (finding,) = found.findings()
    assert (finding.code, finding.source) == ("growing", "train.py:44")
    assert finding.cost == pytest.approx(5 * MIB / every, rel=0.3)


def test_two_things_that_are_set_up_late_are_no_leak():
    late = training(60, lambda program, step: step in (35, 37) and leak(program, step))
    assert codes(late.snapshot()) == []


def test_a_leak_in_an_evaluation_that_follows_the_training():
    program = training(6)
    for _ in range(40):
        program.free(program.new(MIB, forward(5)))
        program.new(32 * MIB, forward(8))
    growing, full = program.snapshot(GIB).findings()
    assert (growing.code, growing.cost, full.code) == ("growing", 32 * MIB, "full")
    assert growing.message.startswith("Each pass of the last loop")


def test_the_layers_of_a_forward_pass_that_fails_are_no_leak():
    program = Program()
    for nbytes in [MIB] * 4 + [100 * MIB]:
        saved = [program.new(nbytes, forward(line)) for _ in range(12) for line in (5, 8)]
        if nbytes == MIB:
            program.free(program.new(MIB, []), *saved)
    assert codes(program.snapshot(GIB)) == ["full"]


def test_a_kept_graph_in_a_loop_of_inference():
    program = Program()
    for _ in range(8):
        program.new(MIB, forward(5))
        for _ in range(4):
            program.new(MIB, forward(7))
            program.new(MIB, forward(8))
    (finding,) = program.snapshot().findings()
    assert (finding.code, finding.cost) == ("growing", 9 * MIB)
    assert "3 lines, through train.py:40" in finding.message


def test_a_tensor_that_is_joined_to_itself():
    joined = []

    def join(program, step):
        joined.append(program.new((step + 1) * 2 * MIB, loop(45)))
        program.free(*joined[-2:-1])

    (finding,) = (f for f in training(12, join).snapshot().findings() if f.code == "growing")
    assert (finding.cost, finding.source) == (2 * MIB, "train.py:45")
    assert "torch.cat" in finding.message


def test_what_only_looks_like_a_leak():
    window, rng = deque(), random.Random(0)

    def last_twenty(program, step):
        window.append(program.new(5 * MIB, loop(44)))
        program.free(*[window.popleft()] if len(window) > 20 else [])

    bounded = training(60, last_twenty).data()
    assert codes(memory.load(bounded)) == []
    del bounded["device_traces"][0][:-500]  # it then sees the new ones come, and no frames go
    assert codes(memory.load(bounded)) == []

    one_pass = Program()
    one_pass.new(MIB, forward(5))
    for _ in range(24):
        one_pass.new(4 * MIB, forward(7))
        one_pass.new(4 * MIB, forward(8))
    assert codes(one_pass.snapshot()) == []
    assert codes(training(20, size=lambda step: rng.randrange(4, 9) * MIB).snapshot()) == []

    losses = training(20, lambda program, step: program.new(4, loop(46))).snapshot()
    assert codes(losses) == []
    assert "Each step keeps 4 B, too little to matter, from train.py:46." in losses.notes


def test_growing_lengths_fragment_the_cache_with_no_failure():
    program = training(12, size=lambda step: (20 + 4 * step) * MIB)
    found = program.snapshot()
    (finding,) = found.findings()
    assert (finding.code, finding.cost) == (
        "fragmented",
        found.peak_reserved - found.peak_requested,
    )
    assert found.replay(expandable_segments=True).peak_reserved < 1.1 * found.peak_requested
    tight = program.snapshot(1.3 * found.peak_requested)
    assert tight.fits and "empties its cache" in tight.findings()[0].message
    assert tight.replay().peak_reserved == tight.peak_reserved


def test_a_replay_empties_the_cache_where_the_program_did():
    found = training(6, lambda program, step: program.empty_cache(), lambda n: (20 + n) * MIB)
    for settings in Settings(), Settings(expandable=True):
        recorded = found.snapshot(settings=settings)
        again = recorded.replay()
        assert [e._replace(address=0) for e in again.events()] == [
            e._replace(address=0) for e in recorded.events()
        ]
        assert codes(recorded) == []


@pytest.mark.parametrize("settings", [Settings(), Settings(True), Settings(max_split=32 * MIB)])
@pytest.mark.parametrize("seed", range(4))
def test_any_late_start_replays_to_the_same_reserved_bytes(settings, seed):
    rng, program, live = random.Random(seed), Program(), []
    for _ in range(300):
        if rng.random() < 0.02:
            program.empty_cache()
        if live and rng.random() < 0.45:
            program.free(live.pop(rng.randrange(len(live))))
        else:
            live.append(program.new(2 ** rng.uniform(4, 26), loop(1), rng.randrange(2)))
    data = program.data(settings=settings)
    del data["device_traces"][0][: rng.randrange(100, 400)]
    found = memory.load(data)
    again = found.replay()
    assert again.peak_requested == found.peak_requested
    is_exact = again.peak_reserved == found.peak_reserved
    assert is_exact or any("The run itself reserved" in note for note in again.notes)
    assert again.peak_reserved == pytest.approx(found.peak_reserved, rel=0.05)


def test_two_snapshots_give_what_grew():
    before, after = (training(steps, leak).snapshot() for steps in (3, 10))
    assert dict(memory.diff(before, after)) == {"train.py:44": 35 * MIB}
    assert dict(memory.diff(after, before, at="peak")) == {"train.py:44": -35 * MIB}
