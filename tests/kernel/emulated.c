// Runs a kernel of another architecture under QEMU: `emulated LIBRARY MEMORY`.
// MEMORY is a file that starts with a plan, as harness.py lays it out, and the kernel changes it in place.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **words) {
    void (*kernel)(int64_t *, int64_t, char *) = dlsym(dlopen(words[1], RTLD_NOW), "kernel");
    int file = open(words[2], O_RDWR);
    char *memory = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    struct { int64_t tasks, scratch, scratch_bytes, count, words[]; } *plan = (void *)memory;
    for (int64_t argument = 0; argument < plan->count; argument++)
        if (plan->words[plan->count + argument]) plan->words[argument] += (int64_t)memory;
    for (int64_t task = plan->tasks - 1; task >= 0; task--) {
        memset(memory + plan->scratch, 0xFF, plan->scratch_bytes);
        kernel(plan->words, task, memory + plan->scratch);
    }
    return 0;
}
