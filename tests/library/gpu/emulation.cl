// Work-items post their registers on a board in local memory, and read those of the others in their crew.

#define LANE (get_local_id(0) % CREW)

void post(__local uint8 *board, uint8 registers) {
    barrier(CLK_LOCAL_MEM_FENCE);
    board[get_local_id(0)] = registers;
    barrier(CLK_LOCAL_MEM_FENCE);
}

__local ushort *posted(__local uint8 *board, int lane) {
    return (__local ushort *)(board + get_local_id(0) - LANE + lane);
}

// An element of registers, by its place among those of its type.
#define FLOAT16(registers, place) vload_half(place, (half *)&(registers))
#define BFLOAT16(registers, place) as_float((uint)((ushort *)&(registers))[place] << 16)
#define TF32(registers, place) as_float(((uint *)&(registers))[place] & 0xffffe000)
#define UINT8(registers, place) ((uchar *)&(registers))[place]
#define INT8(registers, place) ((char *)&(registers))[place]

uint8 registers_of(__local uint8 *board, int lane) {
    return board[get_local_id(0) - LANE + lane];
}

#if CREW == 32

// A register holds PACK neighbouring steps. Four lanes share a row of `a`, or a column of `b`.
#define MMA(name, sum, PACK, LEFT, RIGHT) \
sum##4 name(__local uint8 *board, uint4 a, uint2 b, sum##4 c) { \
    post(board, (uint8)(a, b, 0, 0)); \
    sum sums[4] = {c.s0, c.s1, c.s2, c.s3}; \
    for (int i = 0; i < 4; ++i) \
        for (int t = 0; t < 4; ++t) { \
            uint8 row = registers_of(board, LANE / 4 * 4 + t); \
            uint8 column = registers_of(board, (LANE % 4 * 2 + i % 2) * 4 + t); \
            for (int late = 0; late < 2; ++late) \
                for (int k = 0; k < PACK; ++k) \
                    sums[i] += LEFT(row, (i / 2 + late * 2) * PACK + k) * RIGHT(column, (4 + late) * PACK + k); \
        } \
    return vload4(0, sums); \
}

MMA(emulate_float16, float, 2, FLOAT16, FLOAT16)
MMA(emulate_bfloat16, float, 2, BFLOAT16, BFLOAT16)
MMA(emulate_tf32, float, 1, TF32, TF32)
MMA(emulate_int8, int, 4, UINT8, INT8)

uint4 emulate_load(__local uint8 *board, __local char *row, bool transposes) {
    post(board, (uint8)(*(__local uint4 *)row, 0, 0, 0, 0));
    ushort halves[8];
    for (int i = 0; i < 8; ++i) {
        int down = LANE / 4, across = LANE % 4 * 2 + i % 2;
        halves[i] = posted(board, i / 2 * 8 + (transposes ? across : down))[transposes ? down : across];
    }
    return as_uint4(vload8(0, halves));
}

float emulate_shuffle(__local uint8 *board, float x, int distance) {
    post(board, as_uint(x));
    return as_float(registers_of(board, LANE ^ distance).s0);
}

uint pack_float16(float2 pair) {
    uint packed;
    vstore_half2_rte(pair, 0, (half *)&packed);
    return packed;
}

uint pack_bfloat16(float2 pair) {
    uint2 bits = as_uint2(pair), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return rounded.s0 | rounded.s1 << 16;
}

#define fast_exp2(x) exp2(x)
#define shuffle_xor(x, distance) emulate_shuffle(board, x, distance)
#define mma_float16(a, b, c) emulate_float16(board, a, b, c)
#define mma_bfloat16(a, b, c) emulate_bfloat16(board, a, b, c)
#define mma_tf32(a, b, c) emulate_tf32(board, a, b, c)
#define mma_int8(a, b, c) emulate_int8(board, a, b, c)
#define load_matrices(row) emulate_load(board, row, false)
#define load_transposed(row) emulate_load(board, row, true)
#define COPY(type, to, from, is_real) (*(__local type *)(to) = (is_real) ? *(__global type *)(from) : 0)
#define start_copy_4(to, from, is_real) COPY(uint, to, from, is_real)
#define start_copy_8(to, from, is_real) COPY(uint2, to, from, is_real)
#define start_copy_16(to, from, is_real) COPY(uint4, to, from, is_real)
#define close_copies()
#define await_copies(but)

#else

// Component m of `a` is a piece of row m, whose DEPTH steps are shared evenly among the lanes, in their order.
// `b` is all the steps of the lane's own column.
#define DPAS(name, sum, DEPTH, LEFT, RIGHT) \
sum##8 name(__local uint8 *board, uint8 a, int8 b, sum##8 c) { \
    post(board, a); \
    sum sums[8]; \
    vstore8(c, 0, sums); \
    for (int k = 0; k < DEPTH; ++k) { \
        uint8 pieces = registers_of(board, k / (DEPTH / CREW)); \
        for (int m = 0; m < 8; ++m) \
            sums[m] += LEFT(pieces, m * DEPTH / 8 + k % (DEPTH / CREW)) * RIGHT(b, k); \
    } \
    return vload8(0, sums); \
}

DPAS(emulate_float16, float, 16, FLOAT16, FLOAT16)
DPAS(emulate_bfloat16, float, 16, BFLOAT16, BFLOAT16)
DPAS(emulate_int8, int, 32, UINT8, INT8)

#define intel_sub_group_f16_f16_matrix_mad_k16(a, b, c) emulate_float16(board, convert_uint8(a), b, c)
#define intel_sub_group_bf16_bf16_matrix_mad_k16(a, b, c) emulate_bfloat16(board, convert_uint8(a), b, c)
#define intel_sub_group_u8_i8_matrix_mad_k32(a, b, c) emulate_int8(board, convert_uint8(a), b, c)

#endif
