/* Times a C library of one fp32 input and output: program WEIGHTS THREADS INPUT OUTPUT SECONDS SIZE...
   It prints the seconds of each call. */

#define _POSIX_C_SOURCE 200809L
#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static size_t count_of(const kiln_tensor *tensor, int rank) {
    return rank ? count_of(tensor, rank - 1) * tensor->shape[rank - 1] : 1;
}

int main(int count, char **words) {
    kiln_error error = {"a file cannot be opened"};
    kiln_tensor x = {0}, y = {0};
    for (int axis = 0; axis < count - 6; axis++) x.shape[axis] = atoi(words[6 + axis]);
    size_t elements = count_of(&x, count - 6);
    FILE *input = fopen(words[3], "rb"), *output = fopen(words[4], "wb");
    kiln_model *model = kiln_open(model_program(), words[1], atoi(words[2]), &error);
    bool is_well = model && input && output && fread(x.data = malloc(4 * elements), 4, elements, input) == elements;

    double deadline = now() + atof(words[5]);
    for (int call = 0; is_well && (call < 4 || now() < deadline); call++) {
        double start = now();
        is_well = kiln_run(model, &x, &y, &error);
        printf("%.9f\n", now() - start);
    }
    if (!is_well) return fprintf(stderr, "%s\n", error.message), 1;
    fwrite(y.data, 4, count_of(&y, model_program()->outputs[0].rank), output);
    return fclose(output);
}
