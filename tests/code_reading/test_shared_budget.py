"""Lists that share one budget each have a cap, which falls as there are more of them."""

import pytest

from leakcb.code import bounds
from leakcb.code.limits import Form


class SizeLimit:
    form = Form.SIZE
    counts = True


class Reading:
    def __init__(self, step, left, right):
        self.step, self.left, self.right = step, left, right


@pytest.mark.parametrize(
    ("caps", "state"), [((237, 190, 105, 95), bounds.State.PENDING), ((95, 95, 95, 95), bounds.State.OFF_COURSE)]
)
def test_a_cap_on_each_element_may_be_a_bound_only_if_it_falls(caps, state):
    lengths = (2, 180, 3, 1)
    readings = [Reading(80 * at, cap, min(cap, lengths[at])) for at, cap in enumerate(caps)]
    assert bounds._judge(SizeLimit, readings, rate=1).state is state
