"""Recursion under `with_room` takes no new memory from the system."""

import resource

from tilewright._core.frames import with_room


def descend(depth):
    return depth and 1 + descend(depth - 1)


def test_going_up_and_down_the_stack_faults_no_pages():
    def faults():
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        assert all(descend(600) == 600 for _ in range(1000))
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert with_room(faults) < 500  # without it, Python 3.11 has several for each descent
