import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from ridgeline.rational.model import Rational
from ridgeline.representations import bands
from ridgeline.representations.base import as_reals
from ridgeline.representations.ladders import Coupled, Tapped
from ridgeline.representations.reduction import Balanced


@pytest.fixture
def modes(draw):
    def numbers(*shape):
        return torch.complex(draw(*shape), draw(*shape))

    poles, feeds = (
        torch.complex(-0.1 - draw(3, 4).abs() / 5, draw(3, 4) / 2),
        numbers(3, 4, 2, 1) / 3,
    )
    return Rational(poles, feeds @ feeds.mT, numbers(3, 2, 2), numbers(3, 2, 2), draw(3, 2))


@pytest.mark.parametrize("form", [Tapped, Coupled])
def test_ladder_realises_the_poles_with_a_correct_jacobian(form, modes, draw):
    ladder, hz = form(0.0, 1.0, 4, 2, True), draw(30)
    z = ladder.realised(modes)
    assert_close(ladder(z, hz), modes.response(hz / (2 * math.pi)).flatten(2))
    y, steps = ladder(z, hz) + draw(3, 30, 4), 1e-6 * torch.eye(z.shape[1]).to(z)
    slopes = torch.stack(
        [as_reals(ladder(z + h, hz) - ladder(z - h, hz)) / (2 * h.sum()) for h in steps], 1
    )
    found = ladder.linearised(z, hz, y)
    assert_close(found.curvature, slopes @ slopes.mT, rtol=1e-5, atol=1e-7 * found.curvature.max())
    assert_close(
        found.gradient,
        (slopes @ as_reals(ladder(z, hz) - y)[..., None])[..., 0],
        rtol=1e-5,
        atol=1e-4,
    )


@pytest.mark.parametrize("form", [Tapped, Coupled])
def test_any_elements_give_stable_poles(form, modes, draw):
    ladder = form(0.0, 1.0, 4, 2, True)
    assert (ladder.modes(3 * draw(200, ladder.realised(modes).shape[1])).poles.real < 0).all()


def test_balanced_truncation_finds_the_number_of_resonators(modes, draw):
    balanced, omega = Balanced(modes, draw(80)), draw(9)
    assert (balanced.strengths[:, 4] < 1e-9 * balanced.strengths[:, 3]).all()
    assert_close(balanced.truncated(4).undelayed(omega), modes.undelayed(omega))


def test_uncoupled_modes_are_the_same_circuit(modes, draw):
    banded, hz = Coupled(0.0, 1.0, 4, 2, True), draw(9)
    modal = replace(banded, banded=False)
    assert_close(modal(modal.realised(modes), hz), banded(banded.realised(modes), hz))


@pytest.mark.parametrize("centre", [0.0, 0.3, 1 + 2j])
def test_magnitude_and_phase_intervals_have_nominal_coverage(centre, draw):
    deviations = 0.1 * (draw(20_000, 1, 1) * (1 + 0.5j) + 0.7j * draw(20_000, 1, 1))
    mean = deviations[0] * 0 + centre
    prediction, values = (
        bands.prediction(mean, bands.scatter(deviations, 0), mean[:, 0].isnan(), mean),
        mean + deviations,
    )
    for name in ("real", "imag", "magnitude", "db", "phase"):
        low, high = getattr(prediction, name).interval(0.9)
        seen = bands.VIEWS[name](values[:, 0])
        inside = ((low <= seen) & (seen <= high)).double().mean()
        assert inside == 1 if (name, centre) == ("phase", 0) else abs(inside - 0.9) < 0.04
