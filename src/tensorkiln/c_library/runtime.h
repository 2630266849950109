/* The implementation: it fills in a context, which is an array of words, and hands that to the compiled code. */

typedef struct {
    int64_t address, sizes, capacity; /* Positions in the context. */
} kiln_slots;

/* Why a run may end early. In the text, \1 is followed by the position of a word to print, and a semicolon. */
typedef struct {
    int64_t outcome, subject, fault;
    const char *text;
} kiln_message;

struct kiln_layout {
    int64_t (*run)(int64_t *context);
    void (*release)(int64_t *context);
    void (*share)(int64_t *pool, int64_t *job);
    void (*work)(int64_t *state);
    const char *target;
    const kiln_feature *features; /* Ends with a null name. */
    const kiln_slots *ports;      /* The inputs', then the outputs'. */
    const kiln_message *messages; /* Ends with a null text. */
    int64_t file_bytes;
    uint64_t file_sum;
    const int64_t *offsets; /* In the file: each weight's, then that of the context's first image. */
    int64_t weight_count, first_weight_slot, context_bytes;
};

struct kiln_model {
    const kiln_program *program;
    kiln_file file;
    int64_t *context, *pool;
    kiln_worker *workers;
    int worker_count;
    kiln_tensor *outputs;
};

static inline bool kiln_fail(kiln_error *error, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    return false;
}

/* Aligned to 64 bytes, with malloc's own pointer kept just before. */
static inline void *kiln_allocate(int64_t bytes) {
    char *block = (char *)malloc((size_t)bytes + 64);
    if (!block) return NULL;
    void **aligned = (void **)(block + 64 - (uintptr_t)block % 64);
    aligned[-1] = block;
    return aligned;
}

static inline void kiln_free(void *memory) {
    if (memory) free(((void **)memory)[-1]);
}

/* The model that this thread is running. */
static inline kiln_model **kiln_running(void) {
    static KILN_THREAD_LOCAL kiln_model *model;
    return &model;
}

static inline void *kiln_provide(int64_t number) {
    kiln_model *model = *kiln_running();
    kiln_tensor *output = &model->outputs[number];
    size_t bytes = (size_t)model->context[KILN_FIELD_VALUE];
    free(output->data);
    output->data = malloc(bytes ? bytes : 1);
    output->capacity = output->data ? bytes : 0;
    return output->data;
}

static inline bool kiln_check_cpu(const struct kiln_layout *layout, kiln_error *error) {
    for (const kiln_feature *feature = layout->features; feature->name; feature++)
        if (!kiln_cpu_has(feature))
            return kiln_fail(error, "the model is compiled for %s, but this CPU lacks %s.", layout->target, feature->name);
    return true;
}

static inline bool kiln_map_weights(kiln_model *model, const char *path, kiln_error *error) {
    const struct kiln_layout *layout = model->program->layout;
    kiln_file *file = &model->file;
    if (!kiln_map(file, path)) return kiln_fail(error, "cannot read the weights from '%s'.", path);
    uint64_t sum = 0;
    if (file->bytes == layout->file_bytes)
        for (int64_t word = 0; word < file->bytes / 8; word++) sum += ((const uint64_t *)(void *)file->memory)[word];
    if (file->bytes != layout->file_bytes || sum != layout->file_sum)
        return kiln_fail(error, "'%s' is damaged, or is not the file that was written with this header.", path);
    return true;
}

static inline bool kiln_make_context(kiln_model *model, int threads) {
    const struct kiln_layout *layout = model->program->layout;
    int64_t *context = model->context = (int64_t *)kiln_allocate(layout->context_bytes);
    if (!context) return false;
    memcpy(context, model->file.memory + layout->offsets[layout->weight_count], (size_t)layout->context_bytes);
    for (int64_t weight = 0; weight < layout->weight_count; weight++)
        context[layout->first_weight_slot + weight] = (intptr_t)(model->file.memory + layout->offsets[weight]);
    context[KILN_FIELD_THREADS] = threads;
    context[KILN_FIELD_SHARE] = (intptr_t)layout->share;
    context[KILN_FIELD_CLOCK] = (intptr_t)kiln_clock;
    context[KILN_FIELD_ALLOCATE] = (intptr_t)kiln_allocate;
    context[KILN_FIELD_RELEASE] = (intptr_t)kiln_free;
    return true;
}

/* The team of its one caller lies behind it. A thread that the system will not start costs only time. */
static inline bool kiln_make_pool(kiln_model *model, int threads) {
    int64_t pool_words = KILN_POOLHEADER_WORKERS + (int64_t)threads * KILN_WORKER_END;
    int64_t bytes = (pool_words + KILN_TEAM_PLACES + (int64_t)threads * KILN_PLACE_END) * 8;
    int64_t *pool = model->pool = (int64_t *)kiln_allocate(bytes);
    model->workers = (kiln_worker *)calloc((size_t)threads, sizeof(kiln_worker));
    if (!pool || !model->workers) return false;
    memset(pool, 0, (size_t)bytes);
    pool[KILN_POOLHEADER_WAIT] = (intptr_t)kiln_wait;
    pool[KILN_POOLHEADER_WAKE] = (intptr_t)kiln_wake;
    pool[KILN_POOLHEADER_YIELD] = (intptr_t)kiln_yield;
    pool[KILN_POOLHEADER_CLOCK] = (intptr_t)kiln_clock;
    pool[KILN_POOLHEADER_CORES] = pool[KILN_POOLHEADER_THREADS] = threads;
    pool[KILN_POOLHEADER_TEAMS] = (intptr_t)(pool + pool_words);
    model->context[KILN_FIELD_POOL] = (intptr_t)pool;
    for (int thread = 1; thread < threads; thread++) {
        kiln_worker *worker = &model->workers[thread - 1];
        worker->work = model->program->layout->work;
        worker->state = pool + KILN_POOLHEADER_WORKERS + thread * KILN_WORKER_END;
        worker->state[KILN_WORKER_POOL] = (intptr_t)pool;
        worker->state[KILN_WORKER_NUMBER] = thread;
        worker->state[KILN_WORKER_SEMAPHORE] = (intptr_t)worker;
        if (!kiln_start(worker)) break;
        model->worker_count += 1;
    }
    return true;
}

static inline bool kiln_prepare(kiln_model *model, const char *weights, int threads, kiln_error *error) {
    if (threads < 0 || threads > KILN_MAX_THREADS)
        return kiln_fail(error, "threads must be from 0 to %d, but it is %d.", KILN_MAX_THREADS, threads);
    if (!threads) threads = kiln_usable_cores();
    threads = threads < 1 ? 1 : threads > KILN_MAX_THREADS ? KILN_MAX_THREADS : threads;
    if (!kiln_check_cpu(model->program->layout, error) || !kiln_map_weights(model, weights, error)) return false;
    if (!kiln_make_context(model, threads) || !kiln_make_pool(model, threads))
        return kiln_fail(error, "out of memory.");
    if (!kiln_entropy(model->context + KILN_FIELD_ENTROPY) && model->context[KILN_FIELD_IS_RANDOM])
        return kiln_fail(error, "the model draws random numbers, but the system gives no entropy (/dev/urandom).");
    return true;
}

static inline kiln_model *kiln_open(const kiln_program *program, const char *weights, int threads, kiln_error *error) {
    kiln_model *model = (kiln_model *)calloc(1, sizeof(kiln_model));
    if (model) model->program = program;
    if (model ? kiln_prepare(model, weights, threads, error) : kiln_fail(error, "out of memory.")) return model;
    kiln_close(model);
    return NULL;
}

static inline void kiln_close(kiln_model *model) {
    if (!model) return;
    if (model->worker_count) ((volatile int64_t *)model->pool)[KILN_POOLHEADER_CORES] = 0;
    /* Workers wake one another, so every semaphore must outlive every thread. */
    for (int worker = 0; worker < model->worker_count; worker++) kiln_stop(&model->workers[worker]);
    for (int worker = 0; worker < model->worker_count; worker++) kiln_destroy(&model->workers[worker]);
    if (model->context) model->program->layout->release(model->context);
    if (model->file.memory) kiln_unmap(&model->file);
    kiln_free(model->context);
    kiln_free(model->pool);
    free(model->workers);
    free(model);
}

static inline void kiln_format_message(kiln_error *error, const char *text, const int64_t *context) {
    size_t length = 0;
    for (; *text && length + 24 < sizeof error->message; text++) {
        if (*text == '\1') {
            char *end;
            length += (size_t)snprintf(error->message + length, 24, "%lld", (long long)context[strtol(text + 1, &end, 10)]);
            text = end;
        } else {
            error->message[length++] = *text;
        }
    }
    error->message[length] = '\0';
}

static inline bool kiln_explain(const kiln_model *model, int64_t outcome, kiln_error *error) {
    const int64_t *context = model->context;
    for (const kiln_message *message = model->program->layout->messages; error && message->text; message++) {
        bool is_about_this = message->outcome == outcome && message->subject == context[KILN_FIELD_SUBJECT];
        if (is_about_this && message->fault == context[KILN_FIELD_FAULT]) {
            kiln_format_message(error, message->text, context);
            return false;
        }
    }
    return kiln_fail(error, "this call needs more memory than the system can give.");
}

/* The first output that shares memory with an input, or -1. */
static inline int kiln_overlapping(const kiln_program *program, const kiln_tensor *inputs, const kiln_tensor *outputs) {
    for (int input = 0; input < program->input_count; input++) {
        uintptr_t start = (uintptr_t)inputs[input].data, bytes = (uintptr_t)program->inputs[input].element_bytes;
        for (int axis = 0; axis < program->inputs[input].rank; axis++) bytes *= (uintptr_t)inputs[input].shape[axis];
        for (int output = 0; bytes && output < program->output_count; output++) {
            uintptr_t other = (uintptr_t)outputs[output].data;
            if (other && other < start + bytes && start < other + outputs[output].capacity) return output;
        }
    }
    return -1;
}

static inline bool kiln_run(kiln_model *model, const kiln_tensor *inputs, kiln_tensor *outputs, kiln_error *error) {
    const kiln_program *program = model->program;
    if (kiln_was_written(&model->file))
        return kiln_fail(error, "the weights were written to while the model was open. Open it again.");
    int shared = kiln_overlapping(program, inputs, outputs);
    if (shared >= 0) return kiln_fail(error, "output '%s' overlaps an input.", program->outputs[shared].name);
    const kiln_slots *input_slots = program->layout->ports, *output_slots = input_slots + program->input_count;
    int64_t *context = model->context;
    for (int input = 0; input < program->input_count; input++) {
        context[input_slots[input].address] = (intptr_t)inputs[input].data;
        memcpy(context + input_slots[input].sizes, inputs[input].shape, (size_t)program->inputs[input].rank * 8);
    }
    for (int output = 0; output < program->output_count; output++) {
        context[output_slots[output].address] = (intptr_t)outputs[output].data;
        context[output_slots[output].capacity] = outputs[output].data ? (int64_t)outputs[output].capacity : -1;
    }
    /* A child of fork must not draw what its parent does. */
    uint64_t *entropy = (uint64_t *)context + KILN_FIELD_ENTROPY;
    if (context[KILN_FIELD_IS_RANDOM]) *entropy += kiln_process() * UINT64_C(0x9E3779B97F4A7C15);
    model->outputs = outputs;
    /* Each source file that includes this header has its own copy of these two, and they must match. */
    *kiln_running() = model;
    context[KILN_FIELD_PROVIDE] = (intptr_t)kiln_provide;
    int64_t outcome = program->layout->run(context);
    if (outcome) return kiln_explain(model, outcome, error);
    for (int output = 0; output < program->output_count; output++)
        memcpy(outputs[output].shape, context + output_slots[output].sizes, (size_t)program->outputs[output].rank * 8);
    return true;
}
