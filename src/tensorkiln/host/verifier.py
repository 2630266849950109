"""The verifier of host programs: definition before use, and no write to a read-only buffer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tensorkiln.errors import CompilerError
from tensorkiln.host.memory_plan import currents_of, own_buffers
from tensorkiln.host.program import CALL, Check, If, Launch, Loop, Program, ReadSize, Step
from tensorkiln.kernel import STATUS, THREADS, Buffer
from tensorkiln.sizes import Size, Symbol, as_atom, product, symbols_of


def verify(program: Program) -> None:
    ports = [port.tensor for port in (*program.inputs, *program.outputs)]
    _expect(len({tensor.buffer for tensor in ports}) == len(ports), "two ports share a buffer")
    given = {*program.weights, *(port.tensor.buffer for port in program.inputs)}
    donated = {port.tensor.buffer for port in program.inputs if port.is_donated}
    state = _State({THREADS, CALL}, {STATUS, *given}, given - donated)
    for tensor in (port.tensor for port in program.inputs):
        atoms = [as_atom(size) for size in tensor.shape if not isinstance(size, int)]
        _expect(all(isinstance(atom, Symbol) for atom in atoms), f"input '{tensor.name}' has a compound size")
        state.symbols |= symbols_of(*tensor.extents)
    state.run(program.steps)
    for tensor in (port.tensor for port in program.outputs):
        where = f"output '{tensor.name}'"
        state.use(where, [*tensor.shape, tensor.buffer])
        _expect(tensor.buffer.count == product(tensor.extents), f"{where} does not fill its buffer")


@dataclass
class _State:
    """What holds on every path to some step."""

    symbols: set[Symbol]
    filled: set[Buffer]
    read_only: set[Buffer]

    def inner(self) -> _State:
        return _State(set(self.symbols), set(self.filled), set(self.read_only))

    def use(self, where: str, values: Iterable[Buffer | Size]) -> None:
        for value in values:
            if isinstance(value, Buffer):
                is_filled = value in self.filled or value.count == 0
                _expect(is_filled, f"{where} reads '{value.name}', which nothing has written")
            elif unbound := symbols_of(value) - self.symbols:
                raise CompilerError(f"in the host program, {where} needs {set(unbound)}, which nothing has bound")

    def define(self, where: str, pairs: Iterable[tuple[Buffer | Symbol, Buffer | Size]]) -> None:
        """Each target is given with a value that it may take."""
        for target, source in pairs:
            _expect(target not in self.symbols and target not in self.filled, f"{where} binds '{target.name}' again")
            kinds = {value.dtype if isinstance(value, Buffer) else None for value in (target, source)}
            _expect(len(kinds) == 1, f"{where} gives '{target.name}' a value of another type")
            if isinstance(target, Buffer):
                self.filled.add(target)
                self.read_only.add(target)
            else:
                self.symbols.add(target)

    def run(self, steps: list[Step]) -> None:
        for step in steps:
            match step:
                case Launch():
                    self._dispatch(step)
                case Check():
                    self.use(f"the check for {step.origins}", [step.condition, *step.sizes])
                case ReadSize():
                    where = f"the reading of {step.symbol}"
                    _expect(not step.source.dtype.is_float, f"{where} is from floating point")
                    self.use(where, [step.source])
                    self.define(where, [(step.symbol, 0)])
                case If():
                    self._if(step)
                case Loop():
                    self._loop(step)

    def _dispatch(self, step: Launch) -> None:
        where = f"the dispatch for {step.origins}"
        self.use(where, (tensor.buffer for tensor in step.reads))
        self.use(where, (buffer.count for buffer in own_buffers(step) if buffer not in self.filled))
        self.use(where, (size for tensor in (*step.reads, *step.writes) for size in tensor.shape))
        kernel = step.kernel
        sizes = [argument for argument in kernel.arguments if not isinstance(argument, Buffer)]
        sizes += [size for fault in kernel.faults for size in fault.sizes]
        self.use(where, [*sizes, kernel.tasks, kernel.scratch_bytes, step.flops])
        for buffer in (tensor.buffer for tensor in step.writes):
            _expect(buffer not in self.read_only, f"{where} writes '{buffer.name}', which must not change")
            self.filled.add(buffer)

    def _if(self, step: If) -> None:
        where = f"the branch for {step.origins}"
        self.use(where, [step.condition])
        then, otherwise = self.inner(), self.inner()
        then.run(step.then)
        then.use(where, (merged.then for merged in step.results))
        otherwise.run(step.otherwise)
        otherwise.use(where, (merged.otherwise for merged in step.results))
        self._keep_written(then.filled & otherwise.filled, then.read_only | otherwise.read_only)
        self.inner().define(where, ((merged.result, merged.otherwise) for merged in step.results))
        self.define(where, ((merged.result, merged.then) for merged in step.results))

    def _loop(self, step: Loop) -> None:
        where = f"the loop for {step.origins}"
        self.use(where, [0 if step.limit is None else step.limit, *(carried.initial for carried in step.carried)])
        body = self.inner()
        body.define(where, [(step.iteration, 0), *((carried.current, carried.initial) for carried in step.carried)])
        body.read_only -= {carried.current for carried in step.carried if carried.is_mutable}
        body.use(where, [step.condition])
        body.run(step.body)
        body.use(where, (carried.following for carried in step.carried))
        self._keep_written(body.filled, body.read_only.union(currents_of(step)))
        for stacked in step.stacked:
            body.use(where, [stacked.element, stacked.element.count, *(size for size, _ in stacked.sizes)])
            self.define(where, [(stacked.result, stacked.element), *((symbol, 0) for _, symbol in stacked.sizes)])
        self.define(where, [(step.trip_count, 0), *((carried.final, carried.following) for carried in step.carried)])

    def _keep_written(self, filled: set[Buffer], borrowed: set[Buffer]) -> None:
        """Steps inside can fill a buffer for those outside only if its size is known out here."""
        self.filled |= {buffer for buffer in filled - borrowed if symbols_of(buffer.count) <= self.symbols}


def _expect(holds: bool, complaint: str) -> None:
    if not holds:
        raise CompilerError(f"in the host program, {complaint}")
