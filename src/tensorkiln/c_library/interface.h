/* The interface, which is the same for every model. A program may include the headers of several. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { KILN_MAX_AXES = 16 };

/* An input or an output, as the model declares it. A size that varies is -1. */
typedef struct {
    const char *name;
    const char *type; /* As NumPy names it: "float32", "int64"... */
    int element_bytes;
    int rank;
    int64_t shape[KILN_MAX_AXES];
} kiln_port;

/* A tensor in row-major order, with the type and the rank of its port. */
typedef struct {
    void *data;
    int64_t shape[KILN_MAX_AXES];
    size_t capacity; /* For an output: how many bytes `data` can hold. */
} kiln_tensor;

typedef struct {
    char message[512];
} kiln_error;

/* A compiled model. Its header defines one. */
typedef struct {
    int input_count, output_count;
    const kiln_port *inputs, *outputs;
    const struct kiln_layout *layout;
} kiln_program;

typedef struct kiln_model kiln_model;

/* Maps the weights and starts the threads: `threads` with the caller's own, or with 0, one for each physical core
   that the process may use. Gives NULL if the CPU or the file does not suit. `error` may be NULL, here and below. */
static inline kiln_model *kiln_open(const kiln_program *program, const char *weights, int threads, kiln_error *error);

/* Runs the model once, and gives false if the inputs do not suit it. A model takes one call at a time; for calls side
   by side, open it once for each thread.

   Outputs work as getline's buffer does. Start with zeroed tensors: where `capacity` is too small, `data` is replaced
   with memory from malloc. Pass the same tensors again to use that memory again, and free each `data` in the end.
   An output that overlaps an input is refused. */
static inline bool kiln_run(kiln_model *model, const kiln_tensor *inputs, kiln_tensor *outputs, kiln_error *error);

/* Ends the threads and frees all but the outputs. */
static inline void kiln_close(kiln_model *model);
