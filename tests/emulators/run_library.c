/* Runs the C library `model` once. Each tensor, on standard input and output, is its sizes and then its elements. */

#include "model.h"

static size_t bytes_of(const kiln_port *port, const kiln_tensor *tensor) {
    size_t bytes = port->element_bytes;
    for (int axis = 0; axis < port->rank; axis++) bytes *= tensor->shape[axis];
    return bytes;
}

int main(void) {
    static kiln_tensor inputs[MODEL_INPUTS], outputs[MODEL_OUTPUTS];
    const kiln_program *program = model_program();
    for (int number = 0; number < MODEL_INPUTS; number++) {
        const kiln_port *port = program->inputs + number;
        if (fread(inputs[number].shape, 8, port->rank, stdin) != (size_t)port->rank) return 2;
        size_t bytes = bytes_of(port, inputs + number);
        if (fread(inputs[number].data = malloc(bytes + 1), 1, bytes, stdin) != bytes) return 2;
    }
    kiln_error error;
    kiln_model *model = kiln_open(program, "model.weights", 2, &error);
    if (!model || !kiln_run(model, inputs, outputs, &error)) return fputs(error.message, stderr), 1;
    for (int number = 0; number < MODEL_OUTPUTS; number++) {
        fwrite(outputs[number].shape, 8, program->outputs[number].rank, stdout);
        fwrite(outputs[number].data, 1, bytes_of(program->outputs + number, outputs + number), stdout);
    }
    return 0;
}
