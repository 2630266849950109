"""Runs a schedule's kernels with nothing but PyOpenCL, for any description of a GPU.

A matrix unit that the device lacks is emulated.
Each tensor is a buffer of its exact size, full of NaN, so a checker sees every access that strays.
"""

import warnings

import numpy as np
import pyopencl as cl

from tensorkiln import pipeline, sizes
from tensorkiln.emit import opencl
from tensorkiln.graph import Interpreter
from tensorkiln.host.program import Launch
from tensorkiln.kernel import STATUS, Buffer
from tensorkiln.kernel.verifier import verify
from tensorkiln.options import CompileOptions
from tensorkiln.runtime.opencl import discovery
from tensorkiln.schedule import new_context
from tests.library.gpu.emulation import emulated
from tests.library.networks import network_of, random

#: Of the largest result. bf16 has three bits fewer than fp16.
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3}


class Scheduled:
    def __init__(self, function, *types, gpu, precision=None):
        self.reference, target, compilation = network_of(function, *types), gpu.target("opencl"), pipeline.Compilation()
        network = compilation.read(network_of(function, *types), CompileOptions([target], precision=precision))
        self.program = compilation.schedule(compilation.optimize(network), new_context(target))
        self.launches = [step for step in self.program.steps if isinstance(step, Launch)]
        self.sources = [opencl.kernel_source(launch.kernel, target) for launch in self.launches]
        self.kinds = [launch.kind for launch in self.launches]
        for launch in self.launches:
            verify(launch.kernel.function)
            assert launch.kernel.local_bytes <= gpu.local_bytes
            assert launch.kernel.items <= gpu.max_items

    def run(self, arrays):
        device = discovery.named("opencl")
        context, real_unit = cl.Context([device.native]), discovery.claimed_matrix_unit(device)
        queue, inputs = cl.CommandQueue(context), [port.tensor for port in self.program.inputs]
        lengths = {
            sizes.as_atom(size): length
            for tensor, array in zip(inputs, arrays, strict=True)
            for size, length in zip(tensor.shape, array.shape, strict=True)
        }
        contents = {weight: make() for weight, make in self.program.weights.items()} | {STATUS: np.zeros(2, np.int64)}
        contents |= {tensor.buffer: array for tensor, array in zip(inputs, arrays, strict=True)}
        memory = {}

        def arguments(each):
            if not isinstance(each, Buffer):
                return [np.int64(sizes.evaluate(each, lengths))]
            if each not in memory:
                data = contents[each].tobytes() if each in contents else b"\xff" * sizes.evaluate(each.nbytes, lengths)
                memory[each] = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data or b"\xff")
            return [memory[each], np.int64(0)]

        for launch, source in zip(self.launches, self.sources, strict=True):
            kernel = launch.kernel
            if items := sizes.evaluate(kernel.tasks, lengths) * kernel.items:
                is_on_real_unit = real_unit and source.matrix_unit == real_unit
                text = source.text if is_on_real_unit else emulated(source, kernel.items)
                # Compilers remark on this and that in spite of -w.
                with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                    entry = cl.Kernel(cl.Program(context, text).build("-w", cache_dir=False), opencl.ENTRY)
                entry(queue, (items,), (kernel.items,), *(x for each in kernel.arguments for x in arguments(each)))
        results = []
        for tensor in (port.tensor for port in self.program.outputs):
            results.append(
                np.empty([sizes.evaluate(size, lengths) for size in tensor.shape], tensor.buffer.dtype.numpy)
            )
            if results[-1].size:
                cl.enqueue_copy(queue, results[-1], arguments(tensor.buffer)[0])
        return results

    def expected(self, arrays):
        feeds = {x.name: array for x, array in zip(self.reference.inputs, arrays, strict=True)}
        return list(Interpreter(in_fp64=True).run_network(self.reference, feeds).values())

    def check(self, *arrays, **lengths):
        """Against the float64 reference, on these arrays or on random ones with these lengths."""
        arrays = arrays or [
            random(*(lengths.get(label, label) for label in x.labels), dtype=x.type.dtype.numpy, seed=seed)
            for seed, x in enumerate(self.reference.inputs)
        ]
        for result, wanted in zip(self.run(arrays), self.expected(arrays), strict=True):
            tolerance = 0 if result.dtype.kind in "iu" else TOLERANCES.get(result.dtype.name, 1e-5)
            scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
            np.testing.assert_allclose(result.astype(float), wanted, rtol=0, atol=tolerance * scale)
