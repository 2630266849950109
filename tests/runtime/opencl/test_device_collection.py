import gc

import numpy as np

from tests.runtime.opencl.devices import adder, ramp


def test_memory_of_a_tensor_that_dies_in_a_cycle_serves_the_next():
    model = adder()
    cycle = [model.to_device(ramp(777))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    np.testing.assert_array_equal(model.to_device(ramp(777)).numpy(), ramp(777))
