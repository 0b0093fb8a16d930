import pytest
import torch

from deltatopic_scvi.start._spectrum import Axes
from deltatopic_scvi.start._waypoints import without_waypoints


@pytest.mark.parametrize(
    ("off_line", "spread", "stays"),
    [(4, 10, False), (4, 0, True), (15, 10, True)],
    ids=["a stretch of the way", "compact", "far from the line"],
)
def test_a_cluster_between_two_others_goes_if_its_cells_fill_the_way(off_line, spread, stays):
    torch.manual_seed(0)
    centres = torch.tensor([[-10.0, 0, 0], [0, off_line, 0], [10, 0, 0], [0, 0, 30]])
    truth = centres.repeat_interleave(200, 0)
    truth[200:400, 0] += spread * (torch.rand(200) - 0.5)
    halves = truth / 2 + torch.randn(2, 800, 3) / 2**0.5
    left = without_waypoints(Axes(torch.eye(3), halves.sum(0), halves, torch.ones(800)), centres)
    assert len(left) == 3 + stays
    assert (torch.cdist(centres, left).amin(1) < 3).tolist() == [True, stays, True, True]
