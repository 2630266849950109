import numpy as np
import pytest

from tests.ops.single_node import random


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    random.bit_generator.state = np.random.PCG64(0).state
