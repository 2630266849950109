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

float half_at(__local uint8 *board, int lane, int place) {
    return vload_half(place, (__local half *)posted(board, lane));
}

#if CREW == 32

float4 emulate_mma(__local uint8 *board, uint4 a, uint2 b, float4 c) {
    post(board, (uint8)(a, b, 0, 0));
    float sums[4] = {c.s0, c.s1, c.s2, c.s3};
    for (int i = 0; i < 4; ++i) {
        int row = LANE / 4 + i / 2 * 8, column = LANE % 4 * 2 + i % 2;
        for (int k = 0; k < 16; ++k)
            sums[i] += half_at(board, row % 8 * 4 + k % 8 / 2, (row / 8 + k / 8 * 2) * 2 + k % 2)
                     * half_at(board, column * 4 + k % 8 / 2, (4 + k / 8) * 2 + k % 2);
    }
    return vload4(0, sums);
}

uint4 emulate_load(__local uint8 *board, __local char *row, bool transposes) {
    post(board, (uint8)(*(__local uint4 *)row, 0, 0, 0, 0));
    ushort halves[8];
    for (int i = 0; i < 8; ++i) {
        int down = LANE / 4, across = LANE % 4 * 2 + i % 2;
        halves[i] = posted(board, i / 2 * 8 + (transposes ? across : down))[transposes ? down : across];
    }
    return as_uint4(vload8(0, halves));
}

#define mma(a, b, c) emulate_mma(board, a, b, c)
#define load_matrices(row) emulate_load(board, row, false)
#define load_transposed(row) emulate_load(board, row, true)
#define start_copy(to, from, is_real) (*(__local uint4 *)(to) = (is_real) ? *(__global uint4 *)(from) : 0)
#define close_copies()
#define await_copies(but)

#else

// Component m of `a` is a piece of row m: steps 2l and 2l + 1 in lane l of 8, or step l in lane l of 16.
// Component j of `b` is steps 2j and 2j + 1 of the lane's own column.
float8 emulate_dpas(__local uint8 *board, uint8 a, int8 b, float8 c) {
    post(board, a);
    float sums[8], column[16];
    vstore8(c, 0, sums);
    for (int k = 0; k < 16; ++k)
        column[k] = vload_half(k, (half *)&b);
    for (int m = 0; m < 8; ++m)
        for (int k = 0; k < 16; ++k)
            sums[m] += column[k] * (CREW == 8 ? half_at(board, k / 2, 2 * m + k % 2) : half_at(board, k, 2 * m));
    return vload8(0, sums);
}

#define intel_sub_group_f16_f16_matrix_mad_k16(a, b, c) emulate_dpas(board, convert_uint8(a), b, c)

#endif
