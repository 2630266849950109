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

#ifdef UNIT_mma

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

uint2 dequantize_float16(uint bytes, uint shift, uint scale, uint minimum) {
    float4 codes = convert_float4(as_uchar4(bytes)) + 1024 + FLOAT16(shift, 0);
    float4 weights = codes * FLOAT16(scale, 0) + FLOAT16(minimum, 0);
    return (uint2)(pack_float16(weights.lo), pack_float16(weights.hi));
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
#define COPY(type, to, from, is_real, is_wanted) \
    if (is_wanted) *(__local type *)(to) = (is_real) ? *(__global type *)(from) : 0
#define start_copy_4(to, from, is_real, is_wanted) COPY(uint, to, from, is_real, is_wanted)
#define start_copy_8(to, from, is_real, is_wanted) COPY(uint2, to, from, is_real, is_wanted)
#define start_copy_16(to, from, is_real, is_wanted) COPY(uint4, to, from, is_real, is_wanted)
#define close_copies()
#define await_copies(but)

#elif defined(UNIT_wmma11) || defined(UNIT_wmma12)

// Lane l holds row l % 16 of `a`, and that column of `b` and of the sums. Each operand is posted as one uint8.
#ifdef UNIT_wmma11
// Both halves of the wave hold all 16 steps. Sum i is in row 2 * i + l / 16.
#define ROW(i) (2 * (i) + LANE / 16)
#define HOLDER(line, k) ((line) + LANE / 16 * 16)
#define PLACE(k) (k)
#define HALVES(x) as_uint8(x)
#define BYTES(x) (uint8)(as_uint4(x), 0, 0, 0, 0)
#else
// Each half of the wave holds 8 steps. Sum i is in row i + l / 16 * 8.
#define ROW(i) ((i) + LANE / 16 * 8)
#define HOLDER(line, k) ((line) + (k) / 8 * 16)
#define PLACE(k) ((k) % 8)
#define HALVES(x) (uint8)(as_uint4(x), 0, 0, 0, 0)
#define BYTES(x) (uint8)(as_uint2(x), 0, 0, 0, 0, 0, 0)
#endif

#define WMMA(name, sum, ELEMENT) \
sum##8 name(__local uint8 *board, bool is_a_signed, uint8 a, bool is_b_signed, uint8 b, sum##8 c) { \
    post(board, b); \
    uint8 columns[2] = {registers_of(board, HOLDER(LANE % 16, 0)), registers_of(board, HOLDER(LANE % 16, 8))}; \
    post(board, a); \
    sum sums[8]; \
    vstore8(c, 0, sums); \
    for (int i = 0; i < 8; ++i) \
        for (int late = 0; late < 2; ++late) { \
            uint8 row = registers_of(board, HOLDER(ROW(i), late * 8)); \
            for (int k = late * 8; k < late * 8 + 8; ++k) \
                sums[i] += ELEMENT(is_a_signed, row, PLACE(k)) * ELEMENT(is_b_signed, columns[late], PLACE(k)); \
        } \
    return vload8(0, sums); \
}

#define ANY_FLOAT16(is_signed, registers, place) FLOAT16(registers, place)
#define ANY_BFLOAT16(is_signed, registers, place) BFLOAT16(registers, place)
#define ANY_BYTE(is_signed, registers, place) (is_signed ? (int)INT8(registers, place) : UINT8(registers, place))
WMMA(emulate_float16, float, ANY_FLOAT16)
WMMA(emulate_bfloat16, float, ANY_BFLOAT16)
WMMA(emulate_bytes, int, ANY_BYTE)

// Few devices have vectors of `half`.
#undef as_half8
#undef as_half16
#define as_half8 as_short8
#define as_half16 as_short16
#define F16(a, b, c) emulate_float16(board, true, HALVES(a), true, HALVES(b), c)
#define BF16(a, b, c) emulate_bfloat16(board, true, HALVES(a), true, HALVES(b), c)
#define IU8(is_a_signed, a, is_b_signed, b, c, clamps) emulate_bytes(board, is_a_signed, BYTES(a), is_b_signed, BYTES(b), c)
#ifdef UNIT_wmma11
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 F16
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 BF16
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 IU8
#else
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 F16
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 BF16
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 IU8
#endif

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
