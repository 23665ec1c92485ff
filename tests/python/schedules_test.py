"""The zero-bubble schedules against PyTorch's, and choosing among schedules."""

import itertools
from types import SimpleNamespace

import pytest
from torch.distributed.pipelining import schedules

from command import refusal, report


def order_in_pytorch(schedule, stages, chunks, micro_batches):
    """For each rank, its (letter, micro-batch, part)."""
    kind = {
        "zb-h1": schedules.ScheduleInterleavedZeroBubble,
        "zb-v": schedules.ScheduleZBVZeroBubble,
    }
    stage = {"group_size": stages, "group_rank": 0, "num_stages": stages * chunks, "submod": None}
    own = [SimpleNamespace(**stage, stage_index=chunk) for chunk in range(chunks)]
    order = kind[schedule](own, micro_batches).pipeline_order
    return [
        [
            (each.computation_type.value, each.microbatch_index, each.stage_index)
            for each in order[rank]
            if each
        ]
        for rank in range(stages)
    ]


def length_of(order, times, transfer):
    """Each step starts as soon as its rank is free and its input is there."""
    ends, clocks, left = {}, [0] * len(order), [list(steps) for steps in order]
    last = max(part for steps in order for *_, part in steps)
    while any(left):
        before = len(ends)
        for rank, steps in enumerate(left):
            while steps:
                letter, micro_batch, part = steps[0]
                needs = {
                    "F": ("F", micro_batch, part - 1) if part else None,
                    "I": ("I", micro_batch, part + 1) if part < last else ("F", micro_batch, part),
                    "W": ("I", micro_batch, part),
                }[letter]
                if needs and needs not in ends:
                    break
                arrival = ends.get(needs, 0) + (
                    transfer if needs and needs not in order[rank] else 0
                )
                clocks[rank] = max(clocks[rank], arrival) + times[letter]
                ends[steps.pop(0)] = clocks[rank]
        assert len(ends) > before
    return max(clocks)


@pytest.mark.parametrize(
    ("schedule", "chunks"), [("zb-h1", 1), ("zb-h1", 2), ("zb-h1", 3), ("zb-v", 2)]
)
def test_a_step_is_never_longer_than_in_pytorchs_order(schedule, chunks):
    all_times = itertools.cycle([(1, 1, 1), (4, 5, 3), (2, 1, 4), (5, 2, 1), (3, 7, 3)])
    compared = 0
    for stages, micro_batches in itertools.product((2, 3, 4, 8), (1, 2, 3, 4, 7, 8, 10, 16, 24)):
        try:
            theirs = order_in_pytorch(schedule, stages, chunks, micro_batches)
        except ValueError:
            continue  # It takes only some numbers of micro-batches.
        forward, inputs, weights = times = next(all_times)
        transfer = (0, 0.5, 2, 9)[compared % 4]
        ours = report(
            f"pipeline --schedule {schedule} --stages {stages} --chunks {chunks} --micro-batches "
            f"{micro_batches} --forward-ms {forward} --backward-ms {inputs + weights} --weight-ms "
            f"{weights} --transfer-ms {transfer}"
        )
        assert ours["modes"][1]["step_ms"] <= length_of(
            theirs, dict(zip("FIW", times, strict=True)), transfer
        )
        assert {step[0] for step in ours["ranks"][0]["steps"]} == set("FIW")
        compared += 1
    assert compared >= 25


def test_the_chosen_flags_give_the_promised_step_within_the_bound():
    shape = "pipeline --stages 4 --micro-batches 8 --forward-ms 8 --backward-ms 16"
    chosen = report(f"{shape} --transfer-ms 0.1 --max-activations 4")
    best, *others = chosen["ranking"]
    assert all(each["activations"] <= 4 and each["step_ms"] >= best["step_ms"] for each in others)
    assert {"1f1b", "zb-h1", "zb-v"} <= {each["schedule"] for each in others}
    assert report("pipeline " + chosen["flags"])["modes"][1]["step_ms"] == best["step_ms"]
    assert report(f"{shape} --transfer-ms 20 --choose")["ranking"][0]["activations"] > 4
    assert "the least is 4" in refusal(f"{shape} --max-activations 3")
