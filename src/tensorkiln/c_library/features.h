/* Whether this CPU has a feature. */

/* Something that the code needs of a CPU. On x86-64 that is a bit of a register after CPUID, with the registers that
   the system must save. On AArch64 it is a bit of the entry `leaf` of Linux's auxiliary vector, the processor
   feature `subleaf` of Windows, or the sysctl `name` of macOS. */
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

/* `kiln_amx_trial` takes its memory in rcx, which is the first argument on Windows and the fourth elsewhere. */
#ifdef _MSC_VER
#pragma section(".text")
__declspec(allocate(".text")) static const unsigned char kiln_amx_code[] = {KILN_AMX_TRIAL};
#define kiln_amx_trial ((void (*)(void *, void *, void *, void *))(const void *)kiln_amx_code)
#else
#define KILN_TEXT(...) #__VA_ARGS__
#define KILN_BYTES(...) ".byte " KILN_TEXT(__VA_ARGS__)
static inline void kiln_amx_trial(void *first, void *second, void *third, void *fourth) {
    void (*code)(void *, void *, void *, void *);
    __asm__("lea 1f(%%rip), %0\n jmp 2f\n 1: " KILN_BYTES(KILN_AMX_TRIAL) "\n 2:" : "=r"(code));
    code(first, second, third, fourth);
}
#endif

/* AMX is used only once the system has granted it, and a trial product has been right. */
static inline bool kiln_amx_works(void) {
    enum { WORDS = 256 };
    static const int32_t expected[] = {KILN_AMX_RESULTS};
    struct {
        unsigned char configuration[64];
        int32_t operands[WORDS], results[2][WORDS];
    } trial = {{KILN_AMX_CONFIGURATION}, {0}, {{0}}};
#ifdef __linux__
    long status; /* arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) */
    __asm__ volatile("syscall" : "=a"(status) : "a"(158L), "D"(0x1023L), "S"(18L) : "rcx", "r11", "memory");
    if (status) return false;
#endif
    for (int word = 0; word < WORDS; word++) trial.operands[word] = KILN_AMX_OPERAND;
    kiln_amx_trial(&trial, &trial, &trial, &trial);
    for (int word = 0; word < WORDS; word++)
        if (trial.results[0][word] != expected[0] || trial.results[1][word] != expected[1]) return false;
    return true;
}

static inline bool kiln_cpu_has(const kiln_feature *feature) {
    return kiln_cpuid(feature->leaf & 0x80000000u, 0, 0) >= feature->leaf &&
           (kiln_cpuid(feature->leaf, feature->subleaf, feature->word) >> feature->bit & 1) &&
           (kiln_saved_registers() & feature->saved) == feature->saved &&
           (feature->saved != KILN_AMX_STATE || kiln_amx_works());
}

#elif defined(__linux__)
#include <sys/auxv.h>
static inline bool kiln_cpu_has(const kiln_feature *feature) { return getauxval(feature->leaf) >> feature->bit & 1; }
#elif defined(_WIN32)
static inline bool kiln_cpu_has(const kiln_feature *feature) { return IsProcessorFeaturePresent(feature->subleaf); }
#else
#include <sys/sysctl.h>
static inline bool kiln_cpu_has(const kiln_feature *feature) {
    int answer = 0;
    size_t size = sizeof answer;
    return sysctlbyname(feature->name, &answer, &size, NULL, 0) == 0 && answer;
}
#endif
