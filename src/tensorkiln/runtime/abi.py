"""The ABI between a compiled model and whoever runs it, from Python or from C.

Everything is a 64-bit word: an integer, an address, or a "slot", which is a word's position in the context.

    int64_t kiln_run(int64_t *context);                     one inference; gives a `RunOutcome`
    void    kiln_release(int64_t *context);                 hands all of the context's memory to `RELEASE`
    int64_t kiln_age(int64_t *context, int64_t calls);      counts calls that an idle context was not needed for
    void    kiln_pool_share(int64_t *pool, int64_t *job);   goes in `Field.SHARE`
    void    kiln_pool_work(int64_t *worker);                a worker thread's whole life

A context holds all the state of one call at a time, and keeps the memory that recent calls needed. To make one:

1. Copy the variant's last weight, which is the context's first image, to memory aligned to 64 bytes.
2. From the slot `program["weights"]` on, write the address of each of the variant's other weights.
3. Fill the `REQUIRED_FIELDS`. Those marked optional may stay 0.

`program["inputs"]` and `program["outputs"]` give the slots of each port. Before a call, write each input's `address`
and, from `sizes` on, its shape. For each output write the `address` and `capacity` in bytes of memory that it may use;
if that is too little (-1 always is), `PROVIDE` is asked. After the call, `address` and `sizes` describe the output.
Tensors are in row-major order and aligned to their elements. An input with an alias (the key "room") is updated in
place by writing its `capacity`, as `host.program.Alias` says; left at 0, it is an input like any other. One that
"is_donated" is always updated in place.

A pool is `pool_words(threads)` zeroed words aligned to 64 bytes, and may serve any number of contexts and models whose
`REVISION` is no later than its code's. Fill the `PoolHeader` up to `TEAMS`. Then for each thread from 1 on, fill its
`Worker` up to `SEMAPHORE` and start a thread in `kiln_pool_work`. Worker 0 stands for the callers and needs nothing.
Each caller that is to have workers needs a `Team`. A worker or a team that is missing costs only time.

For an OpenCL device there is no pool. Fill `PAGE_BYTES`, and point `LINK` at a `Link`. The addresses of tensors, and
those from `ALLOCATE`, are then the device's, as `runtime.opencl.memory` makes them. A `Pace` is optional.
"""

from enum import IntEnum

VERSION = 1
#: Of the code that is the same for every model. Formats 1 and 2 have revision 0.
REVISION = 1

RUN = "kiln_run"
RELEASE = "kiln_release"
AGE = "kiln_age"
POOL_SHARE = "kiln_pool_share"
POOL_WORK = "kiln_pool_work"
#: From revision 1, for a CPU. `Binding` says how they are used.
PYTHON_CALL = "kiln_python_call"
PYTHON_PREPARE = "kiln_python_prepare"

WORD = 8
MAX_THREADS = 4096
#: Asking for more bytes than this fails at once, so sums of sizes never overflow.
MAX_BYTES = 1 << 48
#: Kernels on a device index with 32 bits, so each buffer has fewer elements than this.
MAX_DEVICE_ELEMENTS = 1 << 31
#: On a device, each dispatch that can report a fault has this many words of the status buffer to itself.
STATUS_WORDS = 8
#: A loop holds the last call's output while the next is made, so recycling needs two blocks.
BLOCKS_FOR_AN_OUTPUT = 2

#: Trimming: a block of this size or more goes back to the system once a whole period of calls has not needed it.
TRIM_MIN_BYTES = 1 << 20
#: If it is soon needed again, the period backs off exponentially. If only much later, the period starts over.
TRIM_FIRST_PERIOD, TRIM_MAX_PERIOD, TRIM_BACKOFF = 32, 8192, 4
TRIM_SOON_NANOSECONDS = 10_000_000_000


class Field(IntEnum):
    """The first slots of a context."""

    VERSION = 0
    #: How many threads a dispatch may use, the caller's included.
    THREADS = 1
    #: The pool, and the `kiln_pool_share` that goes with its workers, through which revision 0 reaches it.
    POOL = 2
    SHARE = 3
    #: C11's `timespec_get`.
    CLOCK = 4
    #: `void *(int64_t bytes)`: memory aligned to 64 bytes, or null.
    ALLOCATE = 5
    #: `void (void *)`
    RELEASE = 6
    #: `void *(int64_t output)`: `VALUE` bytes for an output whose sizes are in their slots, or null.
    PROVIDE = 7
    # Slot 8 is reserved.
    #: `int64_t (int64_t *context)`: called a few times a second during a long run. Optional.
    POLL = 9
    #: `int64_t (int64_t event)`: gets `2 * dispatch` before each dispatch and `2 * dispatch + 1` after it. Optional.
    #: This, `POLL` and `DRAIN` give 1 to go on and 0 to end the run.
    HOOK = 10
    #: Where the next dispatch's `TimingRecord` goes. Optional. Once that reaches `TIMING_LOG_END`,
    #: `int64_t DRAIN(int64_t *context)` must move it back.
    TIMING_LOG = 11
    TIMING_LOG_END = 12
    DRAIN = 13
    #: Unused bytes to leave on each side of each buffer and of each thread's scratch, a multiple of 64. Optional.
    GUARD = 14
    #: The word of `kernel.ENTROPY`: any number, from which unseeded random operators count on. No two
    #: contexts may start from the same one, nor may a child of `fork` go on from its parent's.
    ENTROPY = 15

    #: How the call ended. That says what the next two hold.
    OUTCOME = 16
    SUBJECT = 17
    VALUE = 18
    #: The two words of `kernel.STATUS`.
    FAULT = 19
    BAD_VALUE = 20

    # The rest is the compiled code's own.
    COUNTDOWN = 21
    DEADLINE = 22
    TIME = 24
    FLOAT_MODE = 26
    BLOCKS_END = 27
    ARGUMENTS = 28
    JOB = 32
    END = 48

    #: For a device: the address of a `Link`, and the size of a page. No buffer is laid across two.
    LINK = 29
    PAGE_BYTES = 30

    #: The number of the call, which seeded random operators draw by. A call that draws, and succeeds, adds 1.
    CALL = 23
    #: 1 in the first image if the program reads `CALL` or `ENTROPY`.
    IS_RANDOM = 31

    #: `int64_t (int64_t calls)`: called after each trimming period. It gives 1 to go on. Optional.
    AGE_OTHERS = 40
    # The compiled code's own: that period, what is left of it, and the largest block of the last trim and its time.
    PERIOD = 41
    CALLS_LEFT = 42
    TRIMMED_BYTES = 43
    TRIMMED_AT = 44

    #: The code's `REVISION`, in the first image.
    REVISION = 45
    #: The compiled code's own: the team that the call holds.
    TEAM = 46
    #: A `Binding`, during a call that has come through it.
    BINDING = 47


#: What every maker of a context fills, be it Python or C. With one thread, `POOL` and `SHARE` are not read.
REQUIRED_FIELDS = (
    Field.THREADS,
    Field.POOL,
    Field.SHARE,
    Field.CLOCK,
    Field.ALLOCATE,
    Field.RELEASE,
    Field.PROVIDE,
    Field.ENTROPY,
)


class RunOutcome(IntEnum):
    DONE = 0
    #: Input `SUBJECT` has a size that the model does not take.
    BAD_INPUT = 1
    #: `program["checks"][SUBJECT]` failed.
    FAILED_CHECK = 2
    #: Dispatch `SUBJECT` reported its fault `FAULT`, counted from 1, with `BAD_VALUE`.
    FAULT = 3
    #: `VALUE` bytes could not be had.
    NO_MEMORY = 4
    #: A size does not fit in a word. `VALUE` holds the bits of a double that estimates it.
    OVERFLOW = 5
    #: Output `SUBJECT` needs `VALUE` bytes, and was given no such memory.
    NO_OUTPUT_MEMORY = 6
    #: A function of the context's asked for the run to end.
    STOPPED = 7
    #: A buffer of `VALUE` bytes does not fit a page of the device.
    TOO_LARGE = 8
    #: A buffer has `VALUE` elements, too many for the device.
    TOO_MANY = 9
    #: OpenCL gave the error `VALUE`, for dispatch `SUBJECT` or else with -1 there.
    DRIVER = 10


class Link(IntEnum):
    """How one context reaches an OpenCL device."""

    #: `clSetKernelArg`, `clEnqueueNDRangeKernel`, `clEnqueueReadBuffer`, `clEnqueueCopyBuffer` and `clFlush`.
    SET_ARGUMENT = 0
    LAUNCH = 1
    READ = 2
    COPY = 3
    FLUSH = 4
    #: An in-order queue, and after how many commands to flush it.
    QUEUE = 5
    FLUSH_EVERY = 6
    #: A `Page` for each page number.
    PAGES = 7
    #: The zeroed status buffer on the device, host memory of its size, and how many dispatches share it.
    #: After `RunOutcome.FAULT`, `SUBJECT` counts among those.
    STATUS = 8
    STATUS_COPY = 9
    REPORTERS = 10

    # The rest is the compiled code's own, and starts at 0.
    UNCHECKED = 11
    UNFLUSHED = 12
    WORD = 13
    END = 14


class Pace(IntEnum):
    """How a context keeps its launches short, for a watchdog. The slots begin at `program["opencl"]["pace"]`."""

    #: The most operations of one launch, and of all those between two flushes. It starts as no limit.
    MAX_WORK = 0
    #: No launch is cut into parts of fewer work-items, since those would leave lanes idle and take as long.
    MIN_ITEMS = 1

    # The rest is the compiled code's own.
    UNFLUSHED_WORK = 2
    FIRST_TASK = 3
    END = 4


class Page(IntEnum):
    #: A `cl_mem`, and a number that no other buffer has had.
    BUFFER = 0
    SERIAL = 1
    END = 2


class TimingRecord(IntEnum):
    """What the timing log records of one dispatch. Times are in nanoseconds."""

    DISPATCH = 0
    START = 1
    END = 2
    FLOPS = 3
    BYTES = 4
    TASKS = 5
    #: One word for each of the context's threads: how long it worked.
    BUSY = 6


class Job(IntEnum):
    """A dispatch as the pool sees it. Thread `t` has the scratch memory at `SCRATCH + t * SCRATCH_STRIDE`."""

    KERNEL = 0
    ARGUMENTS = 1
    TASKS = 2
    THREADS = 3
    SCRATCH = 4
    SCRATCH_STRIDE = 5
    #: Where each thread adds the time that it works, or 0.
    BUSY = 6
    #: How many tasks are claimed at a time. The pool sets it.
    GRAIN = 7


class PoolHeader(IntEnum):
    """The start of a pool. Words that different threads write lie 128 bytes apart, as cores fetch lines in pairs."""

    #: `(void *semaphore, int 1)`, as `sem_wait` and `sem_post`, which ignore the second argument.
    WAIT = 0
    WAKE = 1
    #: `(void)`, as `sched_yield`.
    YIELD = 2
    #: C11's `timespec_get`.
    CLOCK = 3
    #: How many threads may be awake, callers included. 0 sends the workers to `WAIT` for good.
    CORES = 4
    #: The number of the last worker that has been started, plus 1.
    THREADS = 5
    #: The first `Team`.
    TEAMS = 6

    # The compiled code's own. Revision 0 uses the words 16, 17 and 32 in its way.
    LOAD = 16
    WORKERS = 48


class Worker(IntEnum):
    """One thread's state in a pool. Worker `t` starts at word `PoolHeader.WORKERS + t * Worker.END`."""

    POOL = 0
    NUMBER = 1
    #: A semaphore of this thread's own that starts at zero.
    SEMAPHORE = 2

    ASLEEP = 3
    TEAM = 16
    PLACE = 17
    TIME = 32
    FLOAT_MODE = 34
    END = 48


class Team(IntEnum):
    """One caller's part of a pool: `team_words(threads)` zeroed words aligned to 64 bytes."""

    #: The next team, or 0.
    NEXT = 0

    # The compiled code's own: what the members watch, then what the caller writes once in a call.
    TICKET = 1
    JOB = 2
    ARGUMENTS = 3
    MEMBERS = 4
    STATE = 16
    LEFT_AT = 17
    POOL = 18
    TIME = 32
    PLACES = 48


class Place(IntEnum):
    """One thread's state in a team. The caller has place 0."""

    SHARE = 0
    FINISHED = 1
    TIME = 8
    END = 16


class PythonApi(IntEnum):
    """The first words of a `Binding`: the addresses of these functions of CPython and NumPy."""

    Py_IncRef = 0
    Py_DecRef = 1
    PyErr_Clear = 2
    PyEval_SaveThread = 3
    PyEval_RestoreThread = 4
    PyObject_Size = 5
    PyObject_GetItem = 6
    PyDict_New = 7
    PyDict_SetItem = 8
    PyList_GetItem = 9
    PyList_SetItem = 10
    PyList_GetSlice = 11
    PyArray_NewFromDescr = 12
    PyArray_SetBaseObject = 13
    PyArray_EquivTypes = 14


class Binding(IntEnum):
    """What `kiln_python_call` knows of one context. It is used only with code of the runtime's own `REVISION`."""

    #: `kiln_run`, and `kiln_python_prepare`, which that calls once it has written the outputs' sizes that it can.
    RUN = 15
    PREPARE = 16
    CONTEXT = 17
    #: How many there are of each.
    INPUTS = 18
    OUTPUTS = 19
    #: Python's objects. The last two are lists of None at first: an item for each output, and `BLOCKS_FOR_AN_OUTPUT`.
    NONE = 20
    DICT_TYPE = 21
    ARRAY_TYPE = 22
    BYTE_DTYPE = 23
    RESULTS = 24
    BLOCKS = 25

    # The compiled code's own.
    THREAD_STATE = 26
    BLOCK_BYTES = 27

    #: A `BoundPort` for each input, and then for each output.
    PORTS = 28


class BoundPort(IntEnum):
    #: Python's objects.
    NAME = 0
    NUMBER = 1
    DTYPE = 2
    #: Numbers.
    RANK = 3
    ITEM_BYTES = 4
    IS_SHAPE_KNOWN = 5
    #: Slots.
    ADDRESS = 6
    SIZES = 7
    CAPACITY = 8
    #: For an input, in place of that: whether it is donated.
    IS_DONATED = 8
    #: For both ports of an alias: the slot of its capacity, its axis, and the number of its input. Otherwise 0.
    ROOM = 9
    AXIS = 10
    SOURCE = 11

    # The compiled code's own.
    HELD = 12
    TURN = 13
    END = 14


def pool_words(threads: int) -> int:
    return PoolHeader.WORKERS + threads * Worker.END


def team_words(threads: int) -> int:
    return Team.PLACES + threads * Place.END
