import pytest

from headrace.backends.load import gpu_numbers
from headrace.errors import ConfigError


@pytest.mark.parametrize(
    ("named", "numbers"),
    [("cuda", [0, 1]), ("cuda:2", [2, 3]), ("cuda:3,1", [3, 1]), ("cuda:0,2,3", [0, 2])],
)
def test_ranks_take_the_gpus_that_are_named_in_their_order(named, numbers):
    assert gpu_numbers(named, ranks=2, visible=4) == numbers


@pytest.mark.parametrize(
    ("named", "cause"),
    [("cuda:1,3", "of its own"), ("cuda:1,1,2", "of its own"), ("cuda:4,0,1", "visible GPUs is 4")],
)
def test_no_rank_shares_a_gpu_or_takes_one_that_is_not_there(named, cause):
    with pytest.raises(ConfigError, match=cause):
        gpu_numbers(named, ranks=3, visible=4)
