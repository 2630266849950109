/* How many threads can compute at once: physical cores, within the affinity mask and the cgroup's quota.
   `runtime.system.usable_cores` counts the same way. */

#if defined(__linux__)

/* Strict C99 hides `sched_getaffinity`, and a header cannot ask for it after the program's first #include. */
extern int kiln_get_affinity(int process, size_t bytes, void *mask) __asm__("sched_getaffinity");

enum { KILN_MAX_PROCESSORS = 8192, KILN_MAX_PATH = 4096 };

/* Opens `folder/name` for reading, or gives NULL. */
static inline FILE *kiln_open_in(const char *folder, const char *name) {
    char path[KILN_MAX_PATH];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "r") : NULL;
}

/* The first or the second number in a file, or -1. */
static inline long long kiln_number_in(const char *folder, const char *name, int place) {
    long long numbers[2];
    FILE *file = kiln_open_in(folder, name);
    int count = file ? fscanf(file, "%lld %lld", &numbers[0], &numbers[1]) : 0;
    if (file) fclose(file);
    return place < count ? numbers[place] : -1;
}

/* A core is known by the first of its hyper-threads. `root` stands before each path, and is "" outside tests. */
static inline int kiln_physical_cores(const char *root) {
    uint64_t mask[KILN_MAX_PROCESSORS / 64] = {0};
    bool is_counted[KILN_MAX_PROCESSORS] = {false};
    if (kiln_get_affinity(0, sizeof mask, mask)) return (int)sysconf(_SC_NPROCESSORS_ONLN);
    int cores = 0;
    for (int processor = 0; processor < KILN_MAX_PROCESSORS; processor++) {
        if (!(mask[processor / 64] >> processor % 64 & 1)) continue;
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", processor);
        long long core = kiln_number_in(root, name, 0);
        if (core < 0 || core >= KILN_MAX_PROCESSORS) core = processor;
        cores += !is_counted[core];
        is_counted[core] = true;
    }
    return cores;
}

/* No more cores than the quota of a cgroup, or of any above it, rounded up. */
static inline int kiln_within_cgroup(int cores, const char *root, const char *controller, const char *group) {
    char folder[KILN_MAX_PATH];
    if (snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, controller, group) >= (int)sizeof folder)
        return cores;
    const char *top = folder + strlen(folder) - strlen(group);
    for (char *end = folder + strlen(folder); end >= top; end = strrchr(folder, '/')) {
        *end = '\0';
        long long quota = kiln_number_in(folder, *controller ? "cpu.cfs_quota_us" : "cpu.max", 0);
        long long period = kiln_number_in(folder, *controller ? "cpu.cfs_period_us" : "cpu.max", *controller ? 0 : 1);
        if (quota > 0 && period > 0 && (quota - 1) / period < cores) cores = (int)((quota - 1) / period + 1);
    }
    return cores;
}

static inline int kiln_within_quota(int cores, const char *root) {
    FILE *file = kiln_open_in(root, "proc/self/cgroup");
    if (!file) return kiln_within_cgroup(kiln_within_cgroup(cores, root, "", ""), root, "/cpu", "");
    /* Each line is "number:controllers:group". The second version of cgroups names no controllers. */
    for (char line[KILN_MAX_PATH]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':'), *end = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!end) continue;
        *controllers = *end = ',';
        const char *cpu = strstr(controllers, ",cpu,");
        if (end == controllers + 1) cores = kiln_within_cgroup(cores, root, "", end + 1);
        if (cpu && cpu < end) cores = kiln_within_cgroup(cores, root, "/cpu", end + 1);
    }
    fclose(file);
    return cores;
}

static inline int kiln_usable_cores(void) { return kiln_within_quota(kiln_physical_cores(""), ""); }

#elif defined(_WIN32)

static inline int kiln_usable_cores(void) {
    DWORD bytes = 0;
    GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &bytes);
    char *records = (char *)malloc(bytes);
    PSYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX core = (PSYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX)(void *)records;
    int cores = 0;
    if (records && GetLogicalProcessorInformationEx(RelationProcessorCore, core, &bytes))
        for (DWORD offset = 0; offset < bytes; offset += core->Size) {
            core = (PSYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX)(void *)(records + offset);
            cores += 1;
        }
    free(records);
    /* An affinity mask describes one group of processors. */
    DWORD_PTR mask, all;
    if (GetActiveProcessorGroupCount() > 1 || !GetProcessAffinityMask(GetCurrentProcess(), &mask, &all)) return cores;
    int allowed = 0;
    for (; mask; mask &= mask - 1) allowed += 1;
    return cores && cores < allowed ? cores : allowed;
}

#else
#include <sys/sysctl.h>

static inline int kiln_usable_cores(void) {
    int cores = 0;
    size_t bytes = sizeof cores;
    /* The first counts only the performance cores of Apple's own CPUs. */
    if (sysctlbyname("hw.perflevel0.physicalcpu", &cores, &bytes, NULL, 0))
        sysctlbyname("hw.physicalcpu", &cores, &bytes, NULL, 0);
    return cores;
}

#endif
