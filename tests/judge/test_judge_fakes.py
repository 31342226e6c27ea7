"""The fakes that these tests rest on keep up with the judge's protocols."""

import inspect

import evidence as fakes
import pytest

from jgradcheck._judge import evidence as protocols

FAKES = {
    protocols.ValueEvidence: fakes.FakeValues,
    protocols.CoarseEvidence: fakes.FakeCoarseSteps,
    protocols.SlopeEvidence: fakes.FakeSlopes,
    protocols.AutodiffEvidence: fakes.FakeSlopes,
    protocols.RoundingEvidence: fakes.FakeRounding,
    protocols.PrecisionEvidence: fakes.FakeAtPrecision,
    protocols.RuleEvidence: fakes.FakeRules,
}


def parameters(method):
    return [(x.name, x.kind, x.default) for x in inspect.signature(method).parameters.values()]


@pytest.mark.parametrize("protocol", FAKES)
def test_a_fake_has_the_methods_of_its_protocol(protocol):
    for name, member in vars(protocol).items():
        if isinstance(member, property):
            assert isinstance(getattr(FAKES[protocol], name), property), name
        elif inspect.isfunction(member) and not name.startswith("_"):
            assert parameters(getattr(FAKES[protocol], name)) == parameters(member), name


def test_a_misspelt_measurement_is_refused():
    with pytest.raises(TypeError, match="same_value"):
        fakes.FakeLeaf(same_value=False)
