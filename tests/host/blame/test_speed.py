"""The statistics, on a simulated machine whose speed wanders from run to run."""

import math
import random

from kit.host.blame import speed


class Machine:
    def __init__(self, seed):
        self.random, self.level = random.Random(seed), 0.0

    def side(self, factor):
        def measure(number):
            self.level += self.random.gauss(0, 0.04)
            return factor * math.exp(self.level + self.random.gauss(0, 0.06))

        return measure


def alarms(factor):
    machines = map(Machine, range(200))
    return sum(speed.in_turns(m.side(1), m.side(factor)).slower for m in machines)


def test_taking_turns_keeps_false_alarms_rare_and_finds_thirty_percent():
    assert alarms(1) <= 4
    assert alarms(1.3) >= 196


def test_one_slow_stretch_is_not_a_clear_slowdown():
    estimate = speed.from_steps([1.0] * 40, [1.0] * 18 + [1.6] * 22)
    assert estimate.ratio > 1.3
    assert not estimate.slower


def test_against_a_record_every_repeat_must_be_slow():
    assert speed.against_record(1, [1.3, 1.28, 1.33].__getitem__).slower
    assert not speed.against_record(1, [1.3, 1.0, 0.95].__getitem__).slower
