// What kernels use of OpenCL's library, for a Clang that has none of AMD's device libraries.

#define get_local_id(axis) __builtin_amdgcn_workitem_id_x()
#define get_group_id(axis) __builtin_amdgcn_workgroup_id_x()
#define get_global_offset(axis) ((__constant ulong *)__builtin_amdgcn_implicitarg_ptr())[5]
#define barrier(flags) \
    (__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"), __builtin_amdgcn_s_barrier(), \
     __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"))
#define atomic_cmpxchg __sync_val_compare_and_swap

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define vload_half(place, pointer) ((float)(pointer)[place])
#define vstore_half_rte(x, place, pointer) ((pointer)[place] = (x))
#define convert_int4(x) __builtin_convertvector(x, int4)
#define convert_int_sat(x) ((int)(x))
#define fma __builtin_fmaf
#define fabs __builtin_fabsf
#define fmax __builtin_fmaxf
#define rint __builtin_rintf
