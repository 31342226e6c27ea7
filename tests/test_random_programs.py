"""A seeded few of the random programs: the sound one passes, and its broken twin is caught."""

import pytest
from random_programs import Recipe
from twins import names


@pytest.mark.parametrize("seed", [*range(12), 1879])  # The last has a loss that cancels to zero.
def test_random_programs(seed):
    recipe = Recipe.draw(seed)
    assert recipe.check(broken=False).ok
    broken = recipe.check(broken=True)
    assert (broken.verdict, names(broken)) == ("fail", {"planted"})
