/* Runs a model that `kiln compile --c-library` wrote, with no Python. README.md beside this file has the commands. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static size_t count_of(const kiln_port *port, const kiln_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < port->rank; axis++) count *= (size_t)tensor->shape[axis];
    return count;
}

/* A real program has an image or tokens here. This one has a sawtooth in place of floats, and ones for the rest. */
static kiln_tensor make_input(const kiln_port *port, int64_t length) {
    kiln_tensor input = {0};
    for (int axis = 0; axis < port->rank; axis++)
        input.shape[axis] = port->shape[axis] >= 0 ? port->shape[axis] : axis == 0 ? 1 : length;
    size_t count = count_of(port, &input);
    input.data = calloc(count + 1, (size_t)port->element_bytes);
    if (!input.data) abort();
    for (size_t index = 0; index < count; index++) {
        if (!strcmp(port->type, "float32"))
            ((float *)input.data)[index] = (float)(index % 17) / 8 - 1;
        else
            ((char *)input.data)[index * (size_t)port->element_bytes] = 1;
    }
    return input;
}

static void print_output(const kiln_port *port, const kiln_tensor *output) {
    printf("%s: %s [", port->name, port->type);
    for (int axis = 0; axis < port->rank; axis++) printf("%s%lld", axis ? ", " : "", (long long)output->shape[axis]);
    printf("]\n");
    if (strcmp(port->type, "float32")) return;
    const float *values = output->data;
    double squares = 0;
    printf("  first values:");
    for (size_t index = 0; index < count_of(port, output); index++) {
        if (index < 8) printf(" %.7g", values[index]);
        squares += (double)values[index] * values[index];
    }
    printf("\n  sum of squares: %.7g\n", squares);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        fprintf(stderr, "usage: %s WEIGHTS [THREADS [LENGTH]]\n", argv[0]);
        return 2;
    }
    int threads = argc > 2 ? atoi(argv[2]) : 0;
    int length = argc > 3 ? abs(atoi(argv[3])) : 16;

    const kiln_program *program = model_program();
    kiln_error error;
    kiln_model *model = kiln_open(program, argv[1], threads, &error);
    if (!model) {
        fprintf(stderr, "error: %s\n", error.message);
        return 1;
    }

    kiln_tensor inputs[MODEL_INPUTS], outputs[MODEL_OUTPUTS] = {{0}};
    for (int input = 0; input < MODEL_INPUTS; input++) inputs[input] = make_input(&program->inputs[input], length);

    bool succeeded = kiln_run(model, inputs, outputs, &error);
    if (succeeded)
        for (int output = 0; output < MODEL_OUTPUTS; output++) print_output(&program->outputs[output], &outputs[output]);
    else
        fprintf(stderr, "error: %s\n", error.message);

    for (int input = 0; input < MODEL_INPUTS; input++) free(inputs[input].data);
    for (int output = 0; output < MODEL_OUTPUTS; output++) free(outputs[output].data);
    kiln_close(model);
    return succeeded ? 0 : 1;
}
