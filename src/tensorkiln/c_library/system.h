/* All that depends on the operating system. */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>
#endif

#if defined(_MSC_VER)
#include <intrin.h>
#define KILN_THREAD_LOCAL __declspec(thread)
#else
#define KILN_THREAD_LOCAL __thread
#endif

/* A thread of the pool, and the semaphore that it sleeps on. The pool's loop never returns, so a worker that is to stop
   leaves it from inside `kiln_wait`. */
typedef struct {
    void (*work)(int64_t *state);
    int64_t *state;
#ifdef _WIN32
    HANDLE thread, wake, stop;
#else
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    int wakes;
    bool stops;
    jmp_buf exit_point;
#endif
} kiln_worker;

/* A mapped file, which stays open. */
typedef struct {
    char *memory;
    int64_t bytes;
#ifdef _WIN32
    HANDLE handle;
#else
    int descriptor;
    int64_t written; /* When, in nanoseconds. */
#endif
} kiln_file;

#ifdef _WIN32

static inline DWORD WINAPI kiln_worker_main(void *worker) {
    ((kiln_worker *)worker)->work(((kiln_worker *)worker)->state);
    return 0;
}

static inline bool kiln_start(kiln_worker *worker) {
    worker->wake = CreateSemaphoreA(NULL, 0, MAXLONG, NULL);
    worker->stop = CreateEventA(NULL, TRUE, FALSE, NULL);
    worker->thread = worker->wake && worker->stop ? CreateThread(NULL, 0, kiln_worker_main, worker, 0, NULL) : NULL;
    return worker->thread != NULL;
}

static inline void kiln_wait(kiln_worker *worker) {
    HANDLE either[2] = {worker->stop, worker->wake};
    if (WaitForMultipleObjects(2, either, FALSE, INFINITE) == WAIT_OBJECT_0) ExitThread(0);
}

static inline void kiln_wake(kiln_worker *worker) { ReleaseSemaphore(worker->wake, 1, NULL); }

static inline void kiln_stop(kiln_worker *worker) {
    SetEvent(worker->stop);
    WaitForSingleObject(worker->thread, INFINITE);
    CloseHandle(worker->thread);
}

static inline void kiln_destroy(kiln_worker *worker) { CloseHandle(worker->wake), CloseHandle(worker->stop); }

static inline void kiln_yield(void) { SwitchToThread(); }

static inline uint64_t kiln_process(void) { return GetCurrentProcessId(); }

/* <stdlib.h> declares this only if it is asked to before the program's first #include. */
#ifndef _CRT_RAND_S
EXTERN_C errno_t __cdecl rand_s(unsigned *);
#endif

static inline bool kiln_entropy(int64_t *word) {
    unsigned halves[2] = {0, 0};
    bool is_filled = !rand_s(&halves[0]) && !rand_s(&halves[1]);
    memcpy(word, halves, sizeof halves);
    return is_filled;
}

static inline void kiln_clock(int64_t *time) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    time[0] = ticks.QuadPart / rate.QuadPart;
    time[1] = ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

static inline bool kiln_map(kiln_file *file, const char *path) {
    HANDLE handle = CreateFileA(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    LARGE_INTEGER size;
    if (handle == INVALID_HANDLE_VALUE) return false;
    HANDLE mapping = GetFileSizeEx(handle, &size) ? CreateFileMappingA(handle, NULL, PAGE_READONLY, 0, 0, NULL) : NULL;
    if (mapping) file->memory = (char *)MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0), CloseHandle(mapping);
    if (!file->memory) return CloseHandle(handle), false;
    file->handle = handle, file->bytes = size.QuadPart;
    return true;
}

/* The open handle keeps all writers out. */
static inline bool kiln_was_written(kiln_file *file) { return (void)file, false; }

static inline void kiln_unmap(kiln_file *file) { UnmapViewOfFile(file->memory), CloseHandle(file->handle); }

#else

static inline void *kiln_worker_main(void *argument) {
    kiln_worker *worker = (kiln_worker *)argument;
    if (!setjmp(worker->exit_point)) worker->work(worker->state);
    return NULL;
}

static inline bool kiln_start(kiln_worker *worker) {
    pthread_mutex_init(&worker->mutex, NULL);
    pthread_cond_init(&worker->condition, NULL);
    return pthread_create(&worker->thread, NULL, kiln_worker_main, worker) == 0;
}

static inline void kiln_wait(kiln_worker *worker) {
    pthread_mutex_lock(&worker->mutex);
    while (!worker->wakes && !worker->stops) pthread_cond_wait(&worker->condition, &worker->mutex);
    bool stops = worker->stops;
    worker->wakes -= 1;
    pthread_mutex_unlock(&worker->mutex);
    if (stops) longjmp(worker->exit_point, 1);
}

static inline void kiln_wake(kiln_worker *worker) {
    pthread_mutex_lock(&worker->mutex);
    worker->wakes += 1;
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->condition);
}

static inline void kiln_stop(kiln_worker *worker) {
    pthread_mutex_lock(&worker->mutex);
    worker->stops = true;
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->condition);
    pthread_join(worker->thread, NULL);
}

static inline void kiln_destroy(kiln_worker *worker) {
    pthread_cond_destroy(&worker->condition);
    pthread_mutex_destroy(&worker->mutex);
}

static inline void kiln_yield(void) { sched_yield(); }

static inline uint64_t kiln_process(void) { return (uint64_t)getpid(); }

static inline bool kiln_entropy(int64_t *word) {
    int file = open("/dev/urandom", O_RDONLY);
    if (file < 0) return false;
    bool is_filled = read(file, word, sizeof *word) == (ssize_t)sizeof *word;
    close(file);
    return is_filled;
}

/* Strict C99 hides both `timespec_get` and `clock_gettime`. */
static inline void kiln_clock(int64_t *time) {
    struct timeval now;
    gettimeofday(&now, NULL);
    time[0] = now.tv_sec, time[1] = (int64_t)now.tv_usec * 1000;
}

static inline int64_t kiln_time_written(const struct stat *status) {
#if defined(__APPLE__) && defined(st_mtime)
    int64_t nanoseconds = status->st_mtimespec.tv_nsec;
#elif defined(st_mtime)
    int64_t nanoseconds = status->st_mtim.tv_nsec;
#else /* Strict C99. */
    int64_t nanoseconds = (int64_t)status->st_mtimensec;
#endif
    return (int64_t)status->st_mtime * 1000000000 + nanoseconds;
}

static inline bool kiln_map(kiln_file *file, const char *path) {
    struct stat status;
    int descriptor = open(path, O_RDONLY);
    if (descriptor < 0) return false;
    void *memory = MAP_FAILED;
    if (!fcntl(descriptor, F_SETFD, FD_CLOEXEC) && !fstat(descriptor, &status))
        memory = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) return close(descriptor), false;
    file->memory = (char *)memory, file->bytes = status.st_size;
    file->descriptor = descriptor, file->written = kiln_time_written(&status);
    return true;
}

/* Whether it was written in place since it was mapped. A file that takes over its name does not count. */
static inline bool kiln_was_written(kiln_file *file) {
    struct stat status;
    if (fstat(file->descriptor, &status)) return true;
    return status.st_size != file->bytes || kiln_time_written(&status) != file->written;
}

static inline void kiln_unmap(kiln_file *file) { munmap(file->memory, (size_t)file->bytes), close(file->descriptor); }

#endif
