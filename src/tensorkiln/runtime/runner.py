"""The runner: calls of one variant's code, on arrays that already have the right type and layout."""

from __future__ import annotations

import copy
import ctypes
import itertools
import math
import struct
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter, call
from typing import Any, NamedTuple

import numpy as np

from tensorkiln import settings
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ArtifactError, DeviceError, InputError
from tensorkiln.runtime import abi, system
from tensorkiln.runtime.abi import Field
from tensorkiln.runtime.addresses import address_of
from tensorkiln.runtime.artifact.mapped import MappedVariant, check_lease
from tensorkiln.runtime.artifact.program import PortSlots
from tensorkiln.runtime.context import Context, Provider, PythonEntry, Shape, has_known_layouts
from tensorkiln.runtime.failures import explain, format_shape
from tensorkiln.runtime.guards import GUARD_BYTES, Guards, HostGuards
from tensorkiln.runtime.hooks import Instruments, TimingLog, instrumented
from tensorkiln.runtime.linking.linker import LinkedCode
from tensorkiln.runtime.overcommit import allocator
from tensorkiln.runtime.pool import shared_pool
from tensorkiln.runtime.randomness import FrozenRandomState, RandomState
from tensorkiln.runtime.state_buffers import StateBuffer, bind_state_buffers, spare_capacity

_MAX_CACHED_SHAPES = 256

_shape_of = attrgetter("shape")
_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


class _CachedShapes(NamedTuple):
    """What an earlier call with the same input shapes has shown, so that this one need not call back into Python."""

    #: The outputs' capacities and the inputs' sizes.
    words: bytes
    output_shapes: list[Shape]
    makers: Sequence[Callable[[], Array]]


class Runner:
    """Calls from several threads are safe: each takes a context that no other is using."""

    def __init__(self, variant: MappedVariant, threads: int | None = None, *, is_guarded: bool | None = None) -> None:
        self.variant, self.program = variant, variant.program
        if self.program.get("abi") != abi.VERSION:
            raise ArtifactError(
                "the model was compiled by a Tensorkiln that runs models differently. Compile it again."
            )
        self.threads = min(threads or system.usable_cores(), abi.MAX_THREADS)
        self.code = LinkedCode(variant.objects)
        self._enter: Callable[[object], int] = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(
            self.code.address(abi.RUN)
        )
        if variant.lease:
            self._enter = partial(_enter_leased, self._enter, variant)
        if settings.perf_map() and "opencl" not in self.program:
            from tensorkiln.runtime.linking.linker import write_perf_map

            write_perf_map(variant, self.code)
        self.is_guarded = settings.debug() if is_guarded is None else is_guarded
        image = variant.weight(-1).view(np.int64)
        self._is_random, self._revision = bool(image[Field.IS_RANDOM]), int(image[Field.REVISION])
        #: Whether a call needs nothing but its inputs and outputs.
        self._is_plain = not self.is_guarded and not self._is_random
        is_current = self._revision == abi.REVISION and "opencl" not in self.program
        self.has_python_entry = self._is_plain and is_current and has_known_layouts()
        self.group = RunnerGroup()
        self._inputs, self._outputs = self.program["inputs"], self.program["outputs"]
        self._dtypes = [DType.of(port["dtype"]).numpy for port in self._outputs]
        self._has_static_outputs = all(port["follows_input_shapes"] for port in self._outputs)
        ports: list[PortSlots] = [*self._inputs, *self._outputs]
        # The ports' addresses, the outputs' capacities and the inputs' sizes lie side by side, in that order.
        words = struct.Struct(f"{len(self._outputs) + sum(len(port['shape']) for port in self._inputs)}q")
        self._pack_words = words.pack
        self._write_ports = struct.Struct(f"{len(ports)}Q{words.size}s").pack_into
        self._ports_at = ports[0]["address"] * abi.WORD if ports else 0
        self._shape_cache: dict[tuple[Shape, ...], _CachedShapes] = {}
        self.idle_contexts: list[Context] = []
        _runners.add(self)

    @property
    def nbytes(self) -> int:
        """The memory that is kept for the next call's intermediate tensors."""
        return sum(context.nbytes for context in self.idle_contexts)

    def run(
        self,
        inputs: Sequence[Array],
        provider: Provider | None = None,
        instruments: Instruments | None = None,
        state_buffers: Mapping[int, StateBuffer] | None = None,
        keep: bool = False,
    ) -> list[Array]:
        """The inputs are in the model's order, row-major and aligned to their elements, as is what `provider` gives.

        An input whose number is in `state_buffers` lies at the start of that buffer, as will its output if it fits.
        `keep` leaves outputs on the device, which a CPU does anyway.
        """
        if provider is None and instruments is None and (outputs := self.try_run(inputs, state_buffers)) is not None:
            return outputs  # type: ignore[no-any-return]
        context = self._take_context()
        try:
            if instruments is None and not state_buffers and self._is_plain:
                return self._run(context, inputs, provider)
            return self._run_instrumented(context, inputs, provider, instruments, state_buffers)
        finally:
            self.idle_contexts.append(context)

    def try_run(self, inputs: object, state_buffers: Mapping[int, StateBuffer] | None = None) -> Any:
        """The whole call in native code: from a dict to a dict by name, or from a list or a tuple to a list.

        The inputs need not have been checked. If any is wrong, or cannot be read in place, this gives None.
        """
        if not self.has_python_entry or (state_buffers and not self._has_static_outputs):
            return None
        context = self._take_context()
        try:
            if state_buffers:
                with spare_capacity(context, self.program, state_buffers):
                    outputs = context.python_entry.call(inputs)
            else:
                outputs = context.python_entry.call(inputs)
            if outputs is None and context.words[Field.OUTCOME]:
                raise self._failure(context)
            return outputs
        finally:
            self.idle_contexts.append(context)

    @contextmanager
    def with_timing_log(self, timing_log: TimingLog) -> Iterator[Runner]:
        """A runner for one thread, whose calls all go into the timing log, with no cost in Python for each."""
        context = self._take_context()
        twin = copy.copy(self)
        twin.idle_contexts, twin.group = [context], RunnerGroup()
        with timing_log.recording(context):
            yield twin
        self.idle_contexts.append(context)

    def forget_contexts(self) -> None:
        self.idle_contexts.clear()

    def age_idle_contexts(self, calls: int) -> None:
        """Only a call trims its own context, and one that a burst of threads left behind may never have another."""
        for context in self.idle_contexts[::-1]:
            try:
                self.idle_contexts.remove(context)
            except ValueError:
                continue  # Another thread has taken it.
            try:
                if context.python_entry:
                    context.python_entry.forget_blocks()
                if context.nbytes >= abi.TRIM_MIN_BYTES and self._age(context.address, calls):
                    raise self._failure(context)
            finally:
                self.idle_contexts.insert(0, context)

    def _take_context(self) -> Any:
        try:
            return self.idle_contexts.pop()
        except IndexError:
            context = self._new_context()
            self.group.add(self, context)
            return context

    @cached_property
    def _age(self) -> Callable[[object, int], int]:
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(self.code.address(abi.AGE))

    def _run_instrumented(
        self,
        context: Context,
        inputs: Sequence[Any],
        provider: Provider | None,
        instruments: Instruments | None,
        state_buffers: Mapping[int, StateBuffer] | None,
    ) -> list[Any]:
        with ExitStack() as stack:
            if self._is_random:
                # Diagnostics see the numbers of a first call, as the reference does, and use up none.
                random = (
                    FrozenRandomState()
                    if instruments and (instruments.hooks or instruments.timing_log)
                    else self.group.random
                )
                number = stack.enter_context(random.next_call())
                context.seed(number, random.entropy(number))
            if self.is_guarded:
                guards = self._new_guards(context, inputs, state_buffers or (), provider)
                inputs, provider = guards.inputs, guards.provide
                instruments = (
                    replace(instruments, hooks=(guards, *instruments.hooks)) if instruments else Instruments((guards,))
                )
            if state_buffers:
                provider = stack.enter_context(bind_state_buffers(context, self.program, state_buffers, provider))
            if instruments:
                stack.enter_context(instrumented(context, self.program, instruments))
            outputs = self._run(context, inputs, provider)
            return guards.deliver(outputs) if self.is_guarded else outputs

    def _run(self, context: Context, inputs: Sequence[Array], provider: Provider | None) -> list[Array]:
        shapes = tuple(map(_shape_of, inputs))
        known = self._shape_cache.get(shapes)
        if known is None:
            return self._run_with_callbacks(context, map(address_of, inputs), shapes, provider)
        if provider is None:
            try:
                outputs = list(map(call, known.makers))
            except MemoryError:
                return self._run_with_callbacks(context, map(address_of, inputs), shapes, provider)
        else:
            outputs = [self._output(number, shape, provider) for number, shape in enumerate(known.output_shapes)]
        self._write_ports(context.words, self._ports_at, *map(address_of, (*inputs, *outputs)), known.words)
        if self._enter(context.address):
            raise self._failure(context)
        return outputs

    def _run_with_callbacks(
        self, context: Context, addresses: Iterable[int], shapes: tuple[Shape, ...], provider: Provider | None
    ) -> list[Array]:
        """Have compiled code ask for each output once it knows the shape."""
        self._check_ranks(shapes)
        count, sizes = len(self._outputs), [size for shape in shapes for size in shape]
        outputs: list[Any] = [None] * count

        def provide(number: int) -> int:
            try:
                outputs[number] = self._output(number, context.slots.port_shape(self._outputs[number]), provider)
            except MemoryError as error:
                if isinstance(error, DeviceError):
                    raise
                return 0
            return self._address(outputs[number])

        words = self._pack_words(*[-1] * count, *sizes)
        self._write_ports(context.words, self._ports_at, *addresses, *[0] * count, words)
        usual, context.call.provide = context.call.provide, provide
        try:
            if self._enter(context.address):
                raise self._failure(context)
        finally:
            context.call.provide = usual

        if self._has_static_outputs:
            if len(self._shape_cache) >= _MAX_CACHED_SHAPES:
                self._shape_cache.clear()
            output_shapes = list(map(_shape_of, outputs))
            makers = list(map(self._maker, range(count), output_shapes))
            self._shape_cache[shapes] = _CachedShapes(
                self._pack_words(*[abi.MAX_BYTES] * count, *sizes), output_shapes, makers
            )
        return outputs

    def _output(self, number: int, shape: Shape, provider: Provider | None) -> Array:
        if provider and (given := provider(number, shape)) is not None:
            return given
        return self._maker(number, shape)()

    def _maker(self, number: int, shape: Shape) -> Callable[[], Array]:
        dtype = self._dtypes[number]
        return partial(allocator(math.prod(shape) * dtype.itemsize), shape, dtype)

    def _address(self, output: Array) -> int:
        return address_of(output)

    def _check_ranks(self, shapes: tuple[Shape, ...]) -> None:
        for port, shape in zip(self._inputs, shapes, strict=True):
            if len(shape) != len(port["shape"]):
                raise InputError(
                    f"input '{port['name']}' has shape {shape}, of rank {len(shape)}, "
                    f"but the model takes {format_shape(port['shape'])}, of rank {len(port['shape'])}."
                )

    def _failure(self, context: Context) -> BaseException:
        error, context.call.error = context.call.error, None
        return error or explain(self.program, context.slots)

    def _new_guards(
        self, context: Context, inputs: Sequence[Any], in_place: Container[int], provider: Provider | None
    ) -> Guards[Any]:
        return HostGuards(self.program, inputs, in_place, provider)

    def _new_context(self) -> Context:
        context = Context(self.variant, self.threads)
        if self.threads > 1:
            pool = shared_pool(self.code, self._revision, context, self.threads)
            context.words[Field.POOL], context.words[Field.SHARE] = pool.address, pool.share
        context.words[Field.GUARD] = GUARD_BYTES if self.is_guarded else 0
        if self.has_python_entry:
            context.python_entry = entry = PythonEntry(self.program, self.code, context.slots)
            context.call.provide = entry.provide
            if self.variant.lease:
                entry.call = partial(_enter_leased, entry.call, self.variant)
        return context


def _enter_leased(enter: Callable[[object], Any], variant: MappedVariant, argument: object) -> Any:
    check_lease(variant.lease)
    result = enter(argument)
    check_lease(variant.lease)
    return result


def _forget_all_contexts() -> None:
    """They name the parent's pool."""
    for runner in _runners:
        runner.forget_contexts()


system.around_fork(in_child=_forget_all_contexts)


class RunnerGroup:
    """What the runners of one model's specialisations share. Contexts refer to it, so it keeps no runner alive."""

    def __init__(self) -> None:
        self.random = RandomState()
        self._members: weakref.WeakValueDictionary[int, Runner] = weakref.WeakValueDictionary()
        self._count = itertools.count()
        self._waiting: list[weakref.ref[Context]] = []

    def add(self, member: Runner, context: Context) -> None:
        """Have a new context's calls age the others. As long as it is the only one, its calls are spared that."""
        self._members[id(member)] = member
        self._waiting.append(weakref.ref(context))
        if next(self._count):
            with suppress(IndexError):
                while True:
                    if (each := self._waiting.pop()()) and not each.words[Field.AGE_OTHERS]:
                        each.serve(Field.AGE_OTHERS, self.age)

    def age(self, calls: int) -> int:
        """One context has had so many calls, for which those that are idle were not needed."""
        for reference in self._members.valuerefs():
            if member := reference():
                member.age_idle_contexts(calls)
        return 1
