"""Drawn models, losses and configs train as plain JAX does."""

import numpy as np
import pytest

import autopar as ap
from autopar.planner.verdict import NoFitError
from support import drawn_models, drawn_state, drawn_training

# From `python -m support.drawn_training --cover`.
COVERING = [
    *(0, 15, 49, 3793, 242, 906, 3757, 4411, 5199, 6980, 2366, 1444, 3676, 1100, 1132, 19328),
    *(2713, 843, 14926, 496, 4152, 145, 295, 378, 434, 1904, 2368, 3191, 274, 394, 703, 826),
    *(3354, 32, 106, 611, 90, 7, 9, 11, 44, 50, 130, 190, 219),
]
# In 20107, XLA moves a ring's permute out of its loop, where it could overtake others on a CPU.
# In 20203, a pipeline fits only with full recompute, though the others seem to.
FOUND_FAULTS = [20107, 20203]


def first_are_quick(seeds, count):
    return [*seeds[:count], *(pytest.param(x, marks=pytest.mark.slow) for x in seeds[count:])]


def test_the_seeds_cover_every_pair_of_features():
    met = set().union(*(drawn_training.pairs_in(drawn_training.draw(x)) for x in COVERING))
    assert met >= drawn_training.all_pairs()


@pytest.mark.parametrize("seed", first_are_quick(COVERING + FOUND_FAULTS, 3))
def test_two_features_together_train_as_plain_jax_does(seed):
    drawn_training.check(drawn_training.draw(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1031, 3793], ids=["two objectives", "a pipeline"])
def test_a_plan_exists_at_the_size_that_a_refusal_gives(seed):
    case = drawn_training.draw(seed)
    batch = drawn_models.batch_of(case, np.random.default_rng(0))
    arguments = drawn_training.arguments_of(case, drawn_models.first_weights(case), batch)
    auto = {"cluster": f"h100-{len(arguments['mesh'].process_ids)}", "memory_limit": 1000}
    arguments["config"] |= {"auto_config": auto, "recompute": "full"}
    with pytest.raises(NoFitError) as refusal:
        ap.dry_run(**arguments)
    auto["memory_limit"] = int(refusal.value.least_bytes / 0.95) + 2
    assert ap.dry_run(**arguments).plan.memory_bytes <= refusal.value.least_bytes


@pytest.mark.parametrize("seed", first_are_quick(range(16), 3))
def test_a_model_with_state_trains_as_in_a_plain_flax_loop(seed):
    drawn_state.check(drawn_state.draw(seed))
