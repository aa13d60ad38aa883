"""What a limit's readings say of where growth stops."""

from types import SimpleNamespace

import pytest

from leakcb.code import bounds
from leakcb.code.limits import Form


@pytest.mark.parametrize(
    ("caps", "state"), [((237, 190, 105, 95), bounds.State.PENDING), ((95, 95, 95, 95), bounds.State.OFF_COURSE)]
)
def test_a_cap_on_each_element_may_be_a_bound_only_if_it_falls_as_they_become_more(caps, state):
    lengths = (2, 60, 3, 1)
    readings = [SimpleNamespace(step=80 * at, left=cap, right=lengths[at]) for at, cap in enumerate(caps)]
    assert bounds._judge(SimpleNamespace(form=Form.SIZE, counts=True), readings, rate=1).state is state
