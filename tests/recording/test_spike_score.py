import math
import pickle
import random

import pytest

from whynan.recording.spikes import PATIENCE, Leap, SpikeDetector


def noisy(steps, level=1.0, seed=0):
    noise = random.Random(seed)
    return [(level * noise.uniform(0.7, 1.3), level * noise.uniform(0.5, 1.5)) for _ in range(steps)]


def leaps(steps):
    detector = SpikeDetector()
    return {step: leap for step, values in enumerate(steps) if (leap := detector.judge(*values))}


def reported(steps):
    return [step for step, leap in leaps(steps).items() if leap.is_new]


@pytest.mark.parametrize("level", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(
    ("loss", "gradient", "quantity"),
    [(30, 1, "loss"), (-30, 1, "loss"), (1, 100, "gradient"), (None, 100, "gradient"), (30, 1e4, "loss")],
)
def test_a_leap_is_found_at_any_scale(level, loss, gradient, quantity):
    steps = noisy(300, level)
    steps[200] = (loss and loss * level, gradient * level)
    value = steps[200][quantity == "gradient"]
    assert leaps(steps) == {200: Leap(quantity, value, pytest.approx(level, rel=0.2), is_new=True)}


@pytest.mark.parametrize(("value", "expected"), [(4.0, [250]), (-0.1, [])], ids=["a leap", "a short batch"])
def test_a_negative_loss_can_leap_to_a_smaller_magnitude(value, expected):
    steps = [(-5 + loss / 10, 1.0) for loss, _ in noisy(300)]
    steps[250] = (value, 1.0)
    assert reported(steps) == expected


noise = random.Random(1)
HEALTHY = {
    "falling": [(10 * 0.97**step, 0.98**step) for step in range(2000)],
    "converged, with bursts": [
        (max(0.9**step, 1e-5 if step % 300 == 0 else 1e-12), 1.0) for step in range(999)
    ],
    "about zero": [(noise.gauss(0, 1), abs(noise.gauss(0, 1))) for _ in range(20_000)],
    "heavy tails": [(noise.lognormvariate(0, 1), noise.lognormvariate(0, 1)) for _ in range(20_000)],
    "flat, with a ripple": [(2.0 + 0.1 * (step == 200), 1.0 + (step == 250)) for step in range(300)],
    "a loss that drops": [(3.0 if step < 200 else 0.0, 1.0) for step in range(300)],
    "a first reward": [(0.0, 0.0)] * 200 + [(5.0, 3.0)] + [(0.0, 0.0)] * 200 + [(5.0, 3.0)],
    "a penalty every 16 steps": [(50.0, 80.0) if step % 16 == 0 else (1.0, 1.0) for step in range(999)],
    "no loss": [(None, gradient) for _, gradient in noisy(300)],
    "the largest floats": [(1.7e308 * (-1) ** step, 1.7e308) for step in range(300)],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_curve_has_no_leap(name):
    assert leaps(HEALTHY[name]) == {}


def test_a_rare_event_is_remembered_beyond_the_window():
    steps = noisy(900)
    steps[300], steps[800] = (3.0, 1.0), (8.0, 1.0)
    assert reported(steps) == []
    assert reported([*noisy(800), steps[800]]) == [800]


@pytest.mark.parametrize("aftermath", [0, 3, 20])
def test_a_spike_is_reported_once_and_hides_no_smaller_one(aftermath):
    steps = noisy(400)
    steps[200], steps[260] = (1e9, 1e9), (10.0, 1.0)
    steps[201 : 201 + aftermath] = noisy(aftermath, 1e4)
    assert reported(steps) == [200, 260]
    assert leaps(steps)[260].usual == pytest.approx(1, rel=0.2)


def test_a_new_level_soon_becomes_the_usual_one():
    steps = noisy(200) + noisy(300, 1000)
    steps[270] = (1e5, 1000.0)
    found = leaps(steps)
    assert list(found) == [*range(200, 200 + PATIENCE), 270]
    assert found[270].is_new and found[270].usual == pytest.approx(1000, rel=0.2)


def test_a_run_that_goes_on_growing_is_reported_once_and_mostly_let_through():
    steps = noisy(200) + [(math.exp(3 + step), 1.0) for step in range(600)]
    assert reported(steps) == [200]
    assert len(leaps(steps)) < 600 / 6


def test_frequent_bad_batches_all_leap():
    steps = noisy(1000)
    bad = range(200, 1000, 10)
    for step in bad:
        steps[step] = (1e6, 1e6)
    assert list(leaps(steps)) == list(bad)
    assert reported(steps) == [200]


def test_its_size_is_bounded():
    detector, sizes = SpikeDetector(), []
    for _ in range(2):
        for values in noisy(16 * 500):
            detector.judge(*values)
        sizes.append(len(pickle.dumps(detector)))
    assert sizes[0] == sizes[1]
