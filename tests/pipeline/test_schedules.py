import itertools

import pytest

from autopar import AutoparError
from autopar.pipeline.schedules import Action, idle_over_busy, make_schedule, simulate

EQUAL = {"F": 1, "B": 1, "W": 1}
SIZES = [(2, 2), (2, 8), (3, 6), (4, 8), (4, 32), (8, 16)]


def most_in_flight(row):
    """Microbatches whose activations a stage holds, until their last task there."""
    last = "W" if any(action.kind == "W" for action in row) else "B"
    return max(itertools.accumulate((a.kind == "F") - (a.kind == last) for a in row))


@pytest.mark.parametrize(("stages", "count"), SIZES)
def test_idle_time_is_what_theory_gives(stages, count):
    def idle(mode, degree=1, durations=EQUAL):
        return idle_over_busy(make_schedule(mode, stages, degree, count), durations)

    assert idle("FThenB") == idle("1F1B") == pytest.approx((stages - 1) / count)
    for degree in (2, 3):
        assert idle("VPP", degree) == pytest.approx((stages - 1) / (degree * count))
        assert idle("VPP", degree, None) == pytest.approx((stages - 1) / (degree * count))
    assert idle("ZBH1") == pytest.approx((stages - 1) / (3 * count))


@pytest.mark.parametrize(("stages", "count"), SIZES)
def test_only_f_then_b_holds_every_microbatch(stages, count):
    def held(mode):
        return max(map(most_in_flight, make_schedule(mode, stages, 1, count).rows))

    assert (held("FThenB"), held("1F1B"), held("ZBH1")) == (count, stages, stages)


def test_any_number_of_microbatches_gives_a_valid_schedule():
    modes = [("FThenB", 1), ("1F1B", 1), ("ZBH1", 1), ("VPP", 1), ("VPP", 2), ("VPP", 3)]
    for (mode, degree), stages, count in itertools.product(modes, range(1, 6), range(1, 12)):
        for trains in (True, False):
            schedule = make_schedule(mode, stages, degree, count, trains=trains)
            assert len(simulate(schedule)) == len(schedule.kinds) * stages * degree * count


def changed(edit):
    schedule = make_schedule("1F1B", 2, 1, 2)
    rows = [list(row) for row in schedule.rows]
    edit(rows)
    return schedule._replace(rows=rows)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[0].pop(), "stage 0 run B1 of chunk 0 0 times, not 1"),
        (lambda rows: rows[1].append(rows[1][0]), "stage 1 run F0 of chunk 1 2 times"),
        (lambda rows: rows[1].append(Action("F", 0, 0)), "F0 of chunk 0 1 times, not 0"),
        (lambda rows: rows[1].reverse(), "B1 of chunk 1 waits for B0 of chunk 1"),
        # Each stage is in order by itself, and they wait for each other.
        (
            lambda rows: [row.insert(1, row.pop(2)) for row in rows],
            "deadlocks: B0 of chunk 0 waits for B0 of chunk 1; F1 of chunk 1 waits for F1",
        ),
    ],
)
def test_the_validator_refuses(edit, message):
    with pytest.raises(AutoparError, match=message):
        simulate(changed(edit))
