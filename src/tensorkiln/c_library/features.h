/* Whether this CPU has a feature. */

/* Something that the code needs of a CPU. On x86-64 that is a bit of a register after CPUID, with the registers that
   the system must save. On AArch64 it is the dot product. */
typedef struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, saved;
} kiln_feature;

#if defined(__x86_64__) || defined(_M_X64)

static inline unsigned kiln_cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
    unsigned words[4];
#ifdef _MSC_VER
    __cpuidex((int *)words, (int)leaf, (int)subleaf);
#else
    __asm__ volatile("cpuid" : "=a"(words[0]), "=b"(words[1]), "=c"(words[2]), "=d"(words[3]) : "a"(leaf), "c"(subleaf));
#endif
    return words[word];
}

static inline unsigned kiln_saved_registers(void) {
    if (!(kiln_cpuid(1, 0, 2) >> 27 & 1)) return 0;
#ifdef _MSC_VER
    return (unsigned)_xgetbv(0);
#else
    unsigned low;
    __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
#ifdef __APPLE__
    low |= 0xe0; /* macOS begins to save AVX-512's registers when a thread first uses them. */
#endif
    return low;
#endif
}

static inline bool kiln_cpu_has(const kiln_feature *feature) {
    return kiln_cpuid(feature->leaf & 0x80000000u, 0, 0) >= feature->leaf &&
           (kiln_cpuid(feature->leaf, feature->subleaf, feature->word) >> feature->bit & 1) &&
           (kiln_saved_registers() & feature->saved) == feature->saved;
}

#elif defined(__linux__)
#include <sys/auxv.h>
static inline bool kiln_cpu_has(const kiln_feature *feature) { return getauxval(AT_HWCAP) >> feature->bit & 1; }
#elif defined(_WIN32)
static inline bool kiln_cpu_has(const kiln_feature *feature) { return (void)feature, IsProcessorFeaturePresent(43); }
#else
static inline bool kiln_cpu_has(const kiln_feature *feature) { return (void)feature, true; }
#endif
