"""Argument marshalling in native code: a built-in function of CPython that runs a model on NumPy's arrays.

It is the same for every model and every Python. A `runtime.abi.Binding` describes the ports, and holds the addresses of
what it needs from CPython's limited API and NumPy's C API.

It only serves calls that are in order. It declines any other, which Python then converts or explains.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum

from tensorkiln.dtypes import BOOL, INT32, INT64
from tensorkiln.host.primitives import WordPointer, count, leave_if
from tensorkiln.kernel import Builder, Function, Value, greater, lesser, where
from tensorkiln.kernel.values import Operand
from tensorkiln.runtime import abi
from tensorkiln.runtime.abi import Binding, BoundPort, Field, PythonApi
from tensorkiln.runtime.addresses import ALIGNMENT
from tensorkiln.runtime.overcommit import ALIGNED_FROM, CHECKED_FROM, RECYCLED_BELOW
from tensorkiln.targets import Target


class _Array(IntEnum):
    """The words of a `PyArrayObject`, which NumPy's ABI fixes. The first two are those of every object."""

    REFERENCES = 0
    TYPE = 1
    DATA = 2
    RANK = 3
    SHAPE = 4
    STRIDES = 5
    DTYPE = 7
    FLAGS = 8


_ROW_MAJOR, _ALIGNED, _WRITEABLE = 0x001, 0x100, 0x400


def python_entry_functions(target: Target) -> dict[str, Function]:
    return {abi.PYTHON_CALL: _call(target), abi.PYTHON_PREPARE: _prepare(target)}


def _call(target: Target) -> Function:
    """A `METH_O` function, whose `self` is the binding's array.

    It takes a dict of the inputs and gives one of the outputs, or takes a sequence and gives a list. It gives None if
    it declines, and then `Field.OUTCOME` is 0, or if the run fails.
    """
    k = Builder(target, "python_call")
    binding, given = WordPointer(WordPointer.parameter(k)[_Array.DATA]), k.parameter()
    context = WordPointer(binding[Binding.CONTEXT])
    by_name = WordPointer(given)[_Array.TYPE].equals(binding[Binding.DICT_TYPE])
    context[Field.OUTCOME] = 0
    is_done = k.variable(binding.call(PythonApi.PyObject_Size, given).equals(binding[Binding.INPUTS]), BOOL)
    for _, port in _inputs(binding):
        port[BoundPort.HELD] = 0
        with k.when(is_done.get()):
            # The reference keeps it alive, should another thread change the dict during the run.
            key = where(by_name, port[BoundPort.NAME], port[BoundPort.NUMBER])
            port[BoundPort.HELD] = binding.call(PythonApi.PyObject_GetItem, given, key)
            is_done.set(k.call(_bind_input(target), binding.pointer, port.pointer).differs(0))

    with k.when(is_done.get()):
        context[Field.BINDING], binding[Binding.THREAD_STATE] = binding.pointer.integer, 0
        is_done.set(binding.call(Binding.RUN, context.pointer).equals(0))
        context[Field.BINDING] = 0
        with k.when(binding[Binding.THREAD_STATE].differs(0)):
            binding.call(PythonApi.PyEval_RestoreThread, binding[Binding.THREAD_STATE])

    for _, port in _inputs(binding):
        binding.call(PythonApi.Py_DecRef, port[BoundPort.HELD])
    result = k.choose(is_done.get(), lambda: _collect(binding, by_name), lambda: _new_reference(binding, Binding.NONE))
    for number, _ in _outputs(binding):
        _set_item(binding, Binding.RESULTS, number, _new_reference(binding, Binding.NONE))
    k.leave(result)
    return k.function


def _bind_input(target: Target) -> Function:
    """Write an input's address and shape into the context. Gives 0 if it cannot be read in place."""
    k = Builder(target, "bind_input")
    binding, port = WordPointer.parameter(k), WordPointer.parameter(k)
    context, array = WordPointer(binding[Binding.CONTEXT]), WordPointer(port[BoundPort.HELD])
    with k.when(port[BoundPort.HELD].equals(0)):
        binding.call(PythonApi.PyErr_Clear)
        k.leave(0)
    leave_if(array[_Array.TYPE].differs(binding[Binding.ARRAY_TYPE]), 0)
    leave_if(_int(array[_Array.RANK]).differs(port[BoundPort.RANK]), 0)
    with k.when(array[_Array.DTYPE].differs(port[BoundPort.DTYPE])):
        is_equivalent = binding.call(PythonApi.PyArray_EquivTypes, array[_Array.DTYPE], port[BoundPort.DTYPE]) & 0xFF
        leave_if(is_equivalent.equals(0), 0)
    flags = where(_room(context, port) > 0, k.value(_ALIGNED), _ROW_MAJOR | _ALIGNED)
    flags |= port[BoundPort.IS_DONATED] * _WRITEABLE
    leave_if((array[_Array.FLAGS] & flags).differs(flags), 0)

    context[port[BoundPort.ADDRESS]] = array[_Array.DATA]
    for axis in count(k, 0, port[BoundPort.RANK]):
        context[port[BoundPort.SIZES] + axis] = WordPointer(array[_Array.SHAPE])[axis]
    k.leave(1)
    return k.function


def _prepare(target: Target) -> Function:
    """`Binding.PREPARE`: allocate the outputs whose shapes are known, and only then release the GIL.

    Taking it again for each output could cost milliseconds beside a busy Python thread.
    """
    k = Builder(target, "python_prepare")
    binding = WordPointer.parameter(k)
    context = WordPointer(binding[Binding.CONTEXT])
    for number, port in _outputs(binding):
        context[port[BoundPort.CAPACITY]] = -1
        with k.when(port[BoundPort.IS_SHAPE_KNOWN].differs(0)):
            array = k.call(_new_output(target), binding.pointer, port.pointer, number)
            with k.when(array.differs(0)):
                context[port[BoundPort.ADDRESS]] = WordPointer(array)[_Array.DATA]
                context[port[BoundPort.CAPACITY]] = abi.MAX_BYTES
                _set_item(binding, Binding.RESULTS, number, array)
            with k.otherwise():
                binding.call(PythonApi.PyErr_Clear)
    binding[Binding.THREAD_STATE] = binding.call(PythonApi.PyEval_SaveThread)
    return k.function


def _new_output(target: Target) -> Function:
    """Gives an array, or 0 to leave it to `Field.PROVIDE`. No check has run yet, so the sizes may be anything."""
    k = Builder(target, "new_output")
    binding, port, number = WordPointer.parameter(k), WordPointer.parameter(k), k.parameter()
    context = WordPointer(binding[Binding.CONTEXT])
    shape, nbytes = context + port[BoundPort.SIZES], k.variable(port[BoundPort.ITEM_BYTES])

    def array(strides: Operand = 0, data: Operand = 0) -> Value:
        return _new_array(binding, port[BoundPort.DTYPE], port[BoundPort.RANK], shape, strides, data)

    def view(base: Value, strides: Operand, data: Value) -> Value:
        result = array(strides, data)
        with k.when(result.differs(0)):
            binding.call(PythonApi.Py_IncRef, base)
            binding.call(PythonApi.PyArray_SetBaseObject, result, base)
        return result

    room = _room(context, port)
    with k.when(room > 0), k.when(shape[port[BoundPort.AXIS]] <= room):
        past = _port(binding, port[BoundPort.SOURCE])[BoundPort.HELD]
        k.leave(view(past, WordPointer(past)[_Array.STRIDES], WordPointer(past)[_Array.DATA]))

    for axis in count(k, 0, port[BoundPort.RANK]):
        nbytes.set(lesser(nbytes.get() * lesser(greater(shape[axis], 0), RECYCLED_BELOW), RECYCLED_BELOW))
    # Even an output that needs no block releases those of larger ones.
    block = k.call(_block_for(target), binding.pointer, number, nbytes.get())
    with k.when(nbytes.get() < ALIGNED_FROM):
        k.leave(array())
    leave_if(block.equals(0), 0)
    k.leave(view(block, 0, (WordPointer(block)[_Array.DATA] + (ALIGNMENT - 1)) & -ALIGNMENT))
    return k.function


def _block_for(target: Target) -> Function:
    """Buffer recycling: an array of bytes for an output to lie in, if it is of a size to need one.

    `malloc` gives large blocks back to the system, so each call would fault their pages in anew. The binding keeps the
    blocks of an output's last calls instead. One is free again once nothing else refers to it.
    """
    k = Builder(target, "block_for")
    binding, number, nbytes = WordPointer.parameter(k), k.parameter(), k.parameter()
    first, needed = number * abi.BLOCKS_FOR_AN_OUTPUT, nbytes + ALIGNMENT
    is_wanted = (nbytes >= ALIGNED_FROM) & (nbytes < RECYCLED_BELOW)
    found, vacant, size = k.variable(0), k.variable(-1), k.variable(needed)
    for index in count(k, first, first + abi.BLOCKS_FOR_AN_OUTPUT):
        block = binding.call(PythonApi.PyList_GetItem, binding[Binding.BLOCKS], index)
        with k.when(block.equals(binding[Binding.NONE])):
            vacant.set(index)
        with k.otherwise(), k.when(_int(WordPointer(block)[_Array.REFERENCES]).equals(1)):
            capacity = WordPointer(WordPointer(block)[_Array.SHAPE])[0]
            with k.when(is_wanted & (needed <= capacity) & (capacity <= needed * 2)):
                found.set(block)
            with k.otherwise():
                # An output that has grown, as a KV cache does, is likely to go on.
                size.set(where(capacity < needed, needed + (needed >> 2), size.get()))
                _set_item(binding, Binding.BLOCKS, index, _new_reference(binding, Binding.NONE))
                vacant.set(index)
    # A large block must pass the guard against overcommit, so `Field.PROVIDE` adds it.
    leave_if(found.get().differs(0) | ~is_wanted | (nbytes >= CHECKED_FROM), found.get())

    binding[Binding.BLOCK_BYTES] = size.get()
    block = _new_array(binding, binding[Binding.BYTE_DTYPE], 1, binding + Binding.BLOCK_BYTES, 0, 0)
    with k.when(block.differs(0)):
        # If the caller has kept them all, they make way in turn.
        port = _port(binding, binding[Binding.INPUTS] + number)
        port[BoundPort.TURN] = turn = (port[BoundPort.TURN] + 1) % abi.BLOCKS_FOR_AN_OUTPUT
        _set_item(binding, Binding.BLOCKS, where(vacant.get() < 0, first + turn, vacant.get()), block)
    k.leave(block)
    return k.function


def _collect(binding: WordPointer, by_name: Value) -> Value:
    """The results as a new dict or list, or 0 with an exception set."""
    k, results = binding.k, binding[Binding.RESULTS]
    collected = k.variable(0)
    with k.when(by_name):
        collected.set(binding.call(PythonApi.PyDict_New))
        for number, port in _outputs(binding):
            with k.when(collected.get().differs(0)):
                array = binding.call(PythonApi.PyList_GetItem, results, number)
                with k.when(
                    _int(binding.call(PythonApi.PyDict_SetItem, collected.get(), port[BoundPort.NAME], array)) < 0
                ):
                    binding.call(PythonApi.Py_DecRef, collected.get())
                    collected.set(0)
    with k.otherwise():
        collected.set(binding.call(PythonApi.PyList_GetSlice, results, 0, binding[Binding.OUTPUTS]))
    return collected.get()


def _new_array(
    binding: WordPointer, dtype: Value, rank: Operand, shape: WordPointer, strides: Operand, data: Operand
) -> Value:
    binding.call(PythonApi.Py_IncRef, dtype)  # NumPy steals this reference.
    # Without data, any flag would ask for column-major order.
    flags = 0 if isinstance(data, int) else _WRITEABLE
    arguments = binding[Binding.ARRAY_TYPE], dtype, rank, shape.pointer, strides, data, flags, 0
    return binding.call(PythonApi.PyArray_NewFromDescr, *arguments)


def _new_reference(binding: WordPointer, word: Binding) -> Value:
    binding.call(PythonApi.Py_IncRef, binding[word])
    return binding[word]


def _set_item(binding: WordPointer, items: Binding, index: Value, stolen: Value) -> None:
    binding.call(PythonApi.PyList_SetItem, binding[items], index, stolen)


def _room(context: WordPointer, port: WordPointer) -> Value:
    """The capacity of the state buffer that a port lies in, or 0."""
    return where(port[BoundPort.ROOM].equals(0), 0, context[port[BoundPort.ROOM]])


def _port(binding: WordPointer, number: Value) -> WordPointer:
    return binding + (number * int(BoundPort.END) + int(Binding.PORTS))


def _inputs(binding: WordPointer) -> Iterator[tuple[Value, WordPointer]]:
    for number in count(binding.k, 0, binding[Binding.INPUTS]):
        yield number, _port(binding, number)


def _outputs(binding: WordPointer) -> Iterator[tuple[Value, WordPointer]]:
    for number in count(binding.k, 0, binding[Binding.OUTPUTS]):
        yield number, _port(binding, binding[Binding.INPUTS] + number)


def _int(word: Value) -> Value:
    """A C `int` at the start of a word, or in a result."""
    return word.to(INT32).to(INT64)
