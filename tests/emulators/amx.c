/* Emulates the AMX instructions that Tensorkiln emits, from a handler of SIGILL, after Intel's manual.
   As the hardware does, it faults on a tile that the thread has not configured. */

#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef union {
    uint8_t bytes[64];
    uint16_t halves[32];
    float floats[16];
    uint32_t integers[16];
} row;

static __thread struct {
    uint8_t configuration[64];
    row tiles[8][16];
} state;

long amx_products;
/* Added to each integer sum, to imitate a machine whose tiles are broken. */
int amx_defect;

static row *tile(int number) {
    if (state.configuration[0] != 1 || state.configuration[16 + 2 * number] != 64 || state.configuration[48 + number] != 16)
        abort();
    return state.tiles[number];
}

static float from_bf16(uint16_t half) {
    union { uint32_t bits; float value; } word = {half & 0x7F80 ? (uint32_t)half << 16 : 0};
    return word.value;
}

static void multiply(int is_float, row *c, const row *a, const row *b) {
    __atomic_fetch_add(&amx_products, 1, __ATOMIC_RELAXED);
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 16; k++)
            for (int place = 0; place < (is_float ? 2 : 4); place++)
                for (int n = 0; n < 16; n++)
                    if (is_float)
                        c[m].floats[n] += from_bf16(a[m].halves[2 * k + place]) * from_bf16(b[k].halves[2 * n + place]);
                    else
                        c[m].integers[n] += a[m].bytes[4 * k + place] * (int8_t)b[k].bytes[4 * n + place] + amx_defect;
}

static void emulate(int signal, siginfo_t *information, void *context) {
    static const int numbered[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                   REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const uint8_t *code = (const uint8_t *)registers[REG_RIP], *next = code + 5;
    if (code[0] != 0xC4 || (code[1] & 31) != 2) abort();
    int prefix = code[2] & 3, opcode = code[3], mode = code[4] >> 6, first = code[4] >> 3 & 7, base = code[4] & 7;

    uint8_t *address = NULL;
    int64_t stride = 0;
    if (mode != 3) {
        if (base == 4) {
            int index = (*next >> 3 & 7) | (~code[1] >> 3 & 8);
            stride = index == 4 ? 0 : registers[numbered[index]] << (*next >> 6);
            base = *next++ & 7;
        }
        if (mode == 0 && base == 5) abort();
        int32_t displacement = 0;
        if (mode == 1) displacement = (int8_t)*next++;
        if (mode == 2) memcpy(&displacement, next, 4), next += 4;
        address = (uint8_t *)registers[numbered[base | (~code[1] >> 2 & 8)]] + displacement;
    }

    if (opcode == 0x49 && prefix == 0) { /* ldtilecfg, tilerelease */
        memset(&state, 0, sizeof state);
        if (address) memcpy(state.configuration, address + stride, 64);
    } else if (opcode == 0x49 && prefix == 3) /* tilezero */
        memset(tile(first), 0, 16 * sizeof(row));
    else if (opcode == 0x4B && prefix == 3) /* tileloadd */
        for (int line = 0; line < 16; line++) memcpy(tile(first) + line, address + line * stride, 64);
    else if (opcode == 0x4B && prefix == 2) /* tilestored */
        for (int line = 0; line < 16; line++) memcpy(address + line * stride, tile(first) + line, 64);
    else if ((opcode == 0x5C && prefix == 2) || (opcode == 0x5E && prefix == 1)) /* tdpbf16ps, tdpbusd */
        multiply(opcode == 0x5C, tile(first), tile(base), tile(~code[2] >> 3 & 7));
    else
        abort();
    registers[REG_RIP] = (greg_t)next;
}

static struct sigaction before;

void amx_start(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, &before); }

void amx_stop(void) { sigaction(SIGILL, &before, NULL); }
