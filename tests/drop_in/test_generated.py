"""A sample of the generated scripts. `generated.py` checks any number."""

import pytest

from tests.drop_in.generated import check
from tests.support import BACKEND

# PyTorch starts a script in a fraction of the others' time.
SEEDS = {"torch": range(12), "jax": range(12, 15), "tensorflow": range(15, 18)}[BACKEND]


@pytest.mark.slow
@pytest.mark.later_cases()
@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_gives_stock_keras_s_result_whole_killed_and_edited(seed, tmp_path):
    check(seed, tmp_path)
