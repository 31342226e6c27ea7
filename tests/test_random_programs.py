"""A seeded few of the random programs: the sound one passes, and its broken twin is caught."""

from dataclasses import replace

import pytest
from random_programs import KINDS, Layer, Recipe, WrongRule, outcome

# A loss that cancels to zero in bfloat16. Written out, so that no change to the drawing loses it.
CANCELLING_LOSS = WrongRule(
    seed=1879,
    kind="rule",
    dtype="bfloat16",
    layers=[Layer("softmax", ("jit",), "custom_vjp"), Layer("tanh", ("plain",), None)],
    where=0,
    fault="row",
    ending=1,
)


def assert_both_twins_are_judged_rightly(recipe):
    for broken in (False, True):
        report = recipe.check(broken=broken)
        assert outcome(recipe, report, broken=broken) == "right", f"{recipe}\n{report}"


@pytest.mark.parametrize("seed", range(10), ids=lambda seed: f"{seed}-{KINDS[seed % len(KINDS)]}")
@pytest.mark.slow
def test_random_programs(seed):
    assert_both_twins_are_judged_rightly(Recipe.draw(seed))


def test_a_loss_that_cancels_to_zero():
    assert_both_twins_are_judged_rightly(CANCELLING_LOSS)


def test_a_fault_that_changes_nothing_is_not_labelled_as_one():
    assert CANCELLING_LOSS.labels_are_true()
    beyond_the_last_layer = replace(CANCELLING_LOSS, where=2)
    assert not beyond_the_last_layer.labels_are_true()
