/* Runs copy plans. plan.py explains the tables, and numpy_runner.py does the same job slowly.
 *
 * A table lists bytes in an order. A copy walks two tables side by side with a cursor each, so
 * neither needs to know how the other is cut. Threads take turns claiming the next slice of the
 * byte range, and each seeks its own cursors there.
 *
 * Volumes run tables that clients send, so nothing in a table is trusted: `prepare` checks its
 * arithmetic, and `copy` checks its rows against the buffers before the first byte moves.
 */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

enum { BUFFER, BUFFERS, OFFSET, WIDTH, FIRST_DIM }; /* a row's columns; then count, stride, ... */
enum { MEMCPY, PREFETCHED, STREAMED, INTERLEAVED }; /* the methods: see methods.py */

#define MAX_DIMS 40
#define MAX_THREADS 64
#define LINE 64 /* bytes in a cache line */
/* Slices are small enough that threads get even shares and a cancelled copy stops soon. In a large
 * copy they span several huge pages, or two threads would often fault in the same fresh page. */
#define MIN_SLICE_BYTES (1 << 20)
#define MAX_SLICE_BYTES (16 << 20)
#define SLICES_A_THREAD 16
#define CHUNK_BYTES 256
#define CHUNKS_AHEAD 8
#define PAGE 4096
#define BLOCK_BYTES (4 * PAGE)
#define LONG_RUN_BYTES (4 * BLOCK_BYTES)
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

static const char TABLE[] = "meshstore.table";

typedef struct {
    PyObject *owner; /* the bytes object behind `cells` */
    const int64_t *cells;
    int64_t rows, columns;
    struct {
        int64_t end;   /* the bytes in this row and all before it */
        int64_t reach; /* the size that each of its buffers must have */
    } measured[];
} Table;

typedef struct {
    int64_t address, size;
} Buffer;

/* One end of a copy: a table, its buffers, and where in the table's bytes the copy starts. */
typedef struct {
    const Table *table;
    const Buffer *buffers;
    int64_t buffer_count, start;
} Side;

typedef struct {
    const Side *side;
    const int64_t *row;
    int64_t row_number, buffer, index[MAX_DIMS];
    int64_t offset; /* of the current run in the current buffer */
    int64_t used;   /* bytes of that run which are behind the cursor */
} Cursor;

typedef struct {
    Side source, target;
    int64_t nbytes, slice_bytes;
    int method;
    const volatile char *stop;
    _Atomic int64_t next_slice;
} Job;

/* What differs between processors
 *
 * An ordinary store first reads its line from memory. A streaming store does not, and leaves the
 * cache alone. `stream_line` writes one aligned line that way. `evict_lines` takes lines out of
 * every cache, so that a copy of a few megabytes can be timed as if it were part of a large one.
 */

#if defined(__x86_64__)
#define STREAMING __attribute__((target("avx2")))

STREAMING static inline void stream_line(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const void *)from);
    __m256i high = _mm256_loadu_si256((const void *)(from + 32));
    _mm256_stream_si256((void *)to, low);
    _mm256_stream_si256((void *)(to + 32), high);
}

static unsigned extended_features(void) {
    unsigned features = 0, unused;
    __get_cpuid_count(7, 0, &unused, &features, &unused, &unused);
    return features;
}

/* Not `__builtin_cpu_supports`, which finds no AVX2 in the wheels that Zig builds. */
__attribute__((target("xsave"))) static bool has_streaming_stores(void) {
    enum { VECTOR_REGISTERS = 6 }; /* the bits that say that the system saves them */
    unsigned features = 0, unused;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    if (!(features & bit_OSXSAVE) || (_xgetbv(0) & VECTOR_REGISTERS) != VECTOR_REGISTERS)
        return false;
    return extended_features() & bit_AVX2;
}

static void finish_streaming(void) { _mm_sfence(); }

__attribute__((target("clflushopt"))) static void evict_lines(char *start, int64_t size) {
    unsigned features = extended_features();
    for (int64_t at = 0; at < size; at += LINE) {
        if (features & bit_CLFLUSHOPT) _mm_clflushopt(start + at);
        else _mm_clflush(start + at);
    }
    _mm_mfence();
}
#elif defined(__aarch64__)
#define STREAMING

static inline void stream_line(char *to, const char *from) {
    __asm__ volatile("ldp q0, q1, [%1]\n"
                     "ldp q2, q3, [%1, #32]\n"
                     "stnp q0, q1, [%0]\n"
                     "stnp q2, q3, [%0, #32]"
                     :
                     : "r"(to), "r"(from)
                     : "v0", "v1", "v2", "v3", "memory");
}

static bool has_streaming_stores(void) { return true; }
static void finish_streaming(void) { __asm__ volatile("dmb ish" ::: "memory"); }

static void evict_lines(char *start, int64_t size) {
    for (int64_t at = 0; at < size; at += LINE)
        __asm__ volatile("dc civac, %0" : : "r"(start + at) : "memory");
    __asm__ volatile("dsb ish" ::: "memory");
}
#else
#define STREAMING

static inline void stream_line(char *to, const char *from) { memcpy(to, from, LINE); }
static bool has_streaming_stores(void) { return false; }
static void finish_streaming(void) {}
static void evict_lines(char *Py_UNUSED(start), int64_t Py_UNUSED(size)) {}
#endif

static bool can_stream; /* asked once, as a virtual machine answers slowly */

/* Moving bytes
 *
 * Once the bytes do not fit the cache, a copy's speed depends on how many loads it keeps in flight.
 * The processor's own prefetcher stops at the end of every page and every run. So runs are cut into
 * chunks, which wait in a short queue. A chunk's cache lines are prefetched when it joins the
 * queue, and have arrived by the time that it leaves and is copied.
 */

typedef struct {
    char *to;
    const char *from;
    int64_t size;
} Chunk;

typedef struct {
    Chunk chunks[CHUNKS_AHEAD];
    unsigned oldest;
    int method;
} Queue;

STREAMING static void stream_lines(char *to, const char *from, int64_t size) {
    for (int64_t at = 0; at < size; at += LINE) stream_line(to + at, from + at);
}

/* Copies four pages in an interleaved order, which keeps more memory banks busy. */
STREAMING static void stream_block(char *to, const char *from, bool has_next) {
    for (int64_t column = 0; column < PAGE; column += 2 * LINE)
        for (int64_t at = column; at < BLOCK_BYTES; at += PAGE) {
            if (has_next) {
                __builtin_prefetch(from + at + BLOCK_BYTES, 0, 2);
                __builtin_prefetch(from + at + BLOCK_BYTES + LINE, 0, 2);
            }
            stream_lines(to + at, from + at, 2 * LINE);
        }
}

/* Streams the start of a long run, whose target is aligned. Returns how many bytes that was. */
static int64_t stream_long_run(int method, char *to, const char *from, int64_t left) {
    if (method == INTERLEAVED) {
        stream_block(to, from, left >= 2 * BLOCK_BYTES);
        return BLOCK_BYTES;
    }
    int64_t size = left - left % LINE;
    stream_lines(to, from, size);
    return size;
}

static bool streams(int method) { return method == STREAMED || method == INTERLEAVED; }
static int64_t past_line(const char *address) { return (int64_t)((uintptr_t)address % LINE); }

/* Only whole lines can be streamed. */
static bool is_streamed(Chunk chunk, int method) {
    return streams(method) && !past_line(chunk.to) && chunk.size % LINE == 0;
}

/* Copies the chunk that has waited longest, and puts another in its place. */
static inline void push(Queue *queue, Chunk chunk) {
    Chunk *slot = &queue->chunks[queue->oldest++ % CHUNKS_AHEAD], due = *slot;
    *slot = chunk;
    bool reads_target = !is_streamed(chunk, queue->method);
    for (int64_t at = 0; at < chunk.size; at += LINE) {
        __builtin_prefetch(chunk.from + at);
        if (reads_target) __builtin_prefetch(chunk.to + at, 1);
    }
    if (is_streamed(due, queue->method)) stream_lines(due.to, due.from, due.size);
    else if (due.size) memcpy(due.to, due.from, (size_t)due.size);
}

static void push_run(Queue *queue, char *to, const char *from, int64_t width) {
    for (int64_t at = 0, size; at < width; at += size) {
        int64_t lead = past_line(to + at);
        if (streams(queue->method) && !lead && width >= LONG_RUN_BYTES &&
            width - at >= BLOCK_BYTES) {
            size = stream_long_run(queue->method, to + at, from + at, width - at);
            continue;
        }
        size = MIN(width - at, CHUNK_BYTES - lead);
        if (streams(queue->method) && size > LINE)
            size = lead ? LINE - lead : size - size % LINE;
        push(queue, (Chunk){to + at, from + at, size});
    }
}

/* Copies `count` runs of `width` bytes. */
static void copy_runs(Queue *queue, char *to, int64_t to_stride, const char *from,
                      int64_t from_stride, int64_t width, int64_t count) {
#define EACH_RUN(size)                                                                             \
    for (int64_t run = 0; run < count; run++)                                                      \
    memcpy(to + run * to_stride, from + run * from_stride, (size_t)(size))

    if (queue->method != MEMCPY && width >= LINE) {
        for (int64_t run = 0; run < count; run++)
            push_run(queue, to + run * to_stride, from + run * from_stride, width);
        return;
    }
    switch (width) { /* with a constant size, a transposed tensor's element is one instruction */
    case 1: EACH_RUN(1); break;
    case 2: EACH_RUN(2); break;
    case 4: EACH_RUN(4); break;
    case 8: EACH_RUN(8); break;
    case 16: EACH_RUN(16); break;
    default: EACH_RUN(width);
    }
}

/* Walking a table */

static int64_t dims(const Table *table) { return (table->columns - FIRST_DIM) / 2; }
static int64_t count_of(const int64_t *row, int64_t dim) { return row[FIRST_DIM + 2 * dim]; }
static int64_t stride_of(const int64_t *row, int64_t dim) { return row[FIRST_DIM + 2 * dim + 1]; }

static int64_t row_start(const Table *table, int64_t row) {
    return row ? table->measured[row - 1].end : 0;
}

/* The row that holds a byte. */
static int64_t row_at(const Table *table, int64_t position) {
    int64_t low = 0, high = table->rows;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (table->measured[middle].end <= position) low = middle + 1;
        else high = middle;
    }
    return low;
}

static void seek(Cursor *cursor, const Side *side, int64_t position) {
    const Table *table = side->table;
    cursor->side = side;
    cursor->row_number = row_at(table, position);
    const int64_t *row = cursor->row = table->cells + cursor->row_number * table->columns;
    position -= row_start(table, cursor->row_number);
    cursor->used = position % row[WIDTH];
    cursor->offset = row[OFFSET];
    position /= row[WIDTH];
    for (int64_t dim = dims(table) - 1; dim >= 0; dim--) {
        cursor->index[dim] = position % count_of(row, dim);
        cursor->offset += cursor->index[dim] * stride_of(row, dim);
        position /= count_of(row, dim);
    }
    cursor->buffer = position;
}

/* Moves on by some runs of the innermost dim, like an odometer. There must be bytes left. */
static void skip_runs(Cursor *cursor, int64_t runs) {
    const Table *table = cursor->side->table;
    const int64_t *row = cursor->row;
    cursor->used = 0;
    for (int64_t dim = dims(table) - 1; dim >= 0; dim--, runs = 1) {
        if (cursor->index[dim] + runs < count_of(row, dim)) {
            cursor->index[dim] += runs;
            cursor->offset += runs * stride_of(row, dim);
            return;
        }
        cursor->offset -= cursor->index[dim] * stride_of(row, dim);
        cursor->index[dim] = 0;
    }
    if (++cursor->buffer < row[BUFFERS]) return;
    do cursor->row_number++;
    while (table->measured[cursor->row_number].end == row_start(table, cursor->row_number));
    cursor->row = table->cells + cursor->row_number * table->columns;
    cursor->buffer = 0;
    cursor->offset = cursor->row[OFFSET];
}

static char *address(const Cursor *cursor) {
    const Buffer *buffer = &cursor->side->buffers[cursor->row[BUFFER] + cursor->buffer];
    return (char *)(intptr_t)buffer->address + cursor->offset + cursor->used;
}

/* Counts the evenly spaced pieces of `width` ahead: whole runs, or else parts of this run. */
static int64_t pieces_ahead(const Cursor *cursor, int64_t width, int64_t *stride) {
    int64_t last = dims(cursor->side->table) - 1;
    if (width == cursor->row[WIDTH]) {
        *stride = stride_of(cursor->row, last);
        return count_of(cursor->row, last) - cursor->index[last];
    }
    *stride = width;
    return (cursor->row[WIDTH] - cursor->used) / width;
}

static void skip_pieces(Cursor *cursor, int64_t width, int64_t count) {
    if (width == cursor->row[WIDTH]) skip_runs(cursor, count);
    else if ((cursor->used += width * count) == cursor->row[WIDTH]) skip_runs(cursor, 1);
}

static void copy_slice(const Job *job, int64_t at, int64_t left) {
    Cursor from, to;
    Queue queue = {.method = job->method};
    seek(&from, &job->source, job->source.start + at);
    seek(&to, &job->target, job->target.start + at);
    for (;;) {
        int64_t from_stride, to_stride;
        int64_t width = MIN(left, MIN(from.row[WIDTH] - from.used, to.row[WIDTH] - to.used));
        int64_t from_count = pieces_ahead(&from, width, &from_stride);
        int64_t to_count = pieces_ahead(&to, width, &to_stride);
        int64_t count = MIN(from_count, to_count);
        if (count * width > left) count = left / width;
        copy_runs(&queue, address(&to), to_stride, address(&from), from_stride, width, count);
        if (!(left -= width * count)) break;
        skip_pieces(&from, width, count);
        skip_pieces(&to, width, count);
    }
    for (int waiting = 0; waiting < CHUNKS_AHEAD; waiting++) push(&queue, (Chunk){0});
}

static void *copy_slices(void *argument) {
    Job *job = argument;
    int64_t size = job->slice_bytes, slices = job->nbytes / size + (job->nbytes % size > 0), slice;
    while (!*job->stop && (slice = atomic_fetch_add(&job->next_slice, 1)) < slices)
        copy_slice(job, slice * size, MIN(size, job->nbytes - slice * size));
    if (streams(job->method)) finish_streaming();
    return NULL;
}

static void run_job(Job *job, int64_t threads) {
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    if (streams(job->method) && !can_stream) job->method = PREFETCHED;
    threads = MAX(1, MIN(threads, MIN(MAX_THREADS, job->nbytes / MIN_SLICE_BYTES)));
    job->slice_bytes = job->nbytes / (threads * SLICES_A_THREAD) / LINE * LINE;
    job->slice_bytes = MAX(MIN_SLICE_BYTES, MIN(MAX_SLICE_BYTES, job->slice_bytes));
    /* If the system refuses a thread, the others take its slices. */
    while (started + 1 < threads && !pthread_create(&helpers[started], NULL, copy_slices, job))
        started++;
    copy_slices(job);
    while (started) pthread_join(helpers[--started], NULL);
}

/* Checks */

/* False if a row has a negative number, or its size or its reach does not fit 63 bits. */
static bool measure_row(Table *table, int64_t number) {
    const int64_t *row = table->cells + number * table->columns;
    bool is_empty = !row[BUFFERS] || !row[WIDTH];
    for (int64_t column = 0; column < table->columns; column++)
        if (row[column] < 0) return false;
    for (int64_t dim = 0; dim < dims(table); dim++) is_empty |= !count_of(row, dim);
    int64_t size = 0, reach = 0, step;
    if (!is_empty) {
        if (__builtin_mul_overflow(row[WIDTH], row[BUFFERS], &size) ||
            __builtin_add_overflow(row[OFFSET], row[WIDTH], &reach))
            return false;
        for (int64_t dim = 0; dim < dims(table); dim++)
            if (__builtin_mul_overflow(size, count_of(row, dim), &size) ||
                __builtin_mul_overflow(count_of(row, dim) - 1, stride_of(row, dim), &step) ||
                __builtin_add_overflow(reach, step, &reach))
                return false;
    }
    table->measured[number].reach = reach;
    return !__builtin_add_overflow(row_start(table, number), size, &table->measured[number].end);
}

/* Whether the table has the bytes to copy, and each row that holds some lies in its buffers. */
static bool fits(const Side *side, int64_t nbytes) {
    const Table *table = side->table;
    int64_t total = row_start(table, table->rows);
    if (side->start < 0 || nbytes < 0 || side->start > total || nbytes > total - side->start)
        return false;
    for (int64_t number = row_at(table, side->start);
         nbytes && row_start(table, number) < side->start + nbytes; number++) {
        const int64_t *row = table->cells + number * table->columns;
        int64_t reach = table->measured[number].reach;
        if (!reach) continue;
        if (row[BUFFERS] > side->buffer_count - row[BUFFER]) return false;
        for (int64_t buffer = 0; buffer < row[BUFFERS]; buffer++)
            if (side->buffers[row[BUFFER] + buffer].size < reach) return false;
    }
    return true;
}

/* The Python module. _kernel.pyi describes it. */

static void free_table(PyObject *capsule) {
    Table *table = PyCapsule_GetPointer(capsule, TABLE);
    Py_DECREF(table->owner);
    free(table);
}

static PyObject *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

static PyObject *prepare(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *cells;
    Py_ssize_t columns;
    if (!PyArg_ParseTuple(args, "Sn", &cells, &columns)) return NULL;
    if (columns <= FIRST_DIM || columns > FIRST_DIM + 2 * MAX_DIMS || columns % 2 ||
        PyBytes_Size(cells) % (8 * columns))
        return refuse("the table is not made of whole rows");
    Py_ssize_t rows = PyBytes_Size(cells) / (8 * columns);
    Table *table = malloc(sizeof(Table) + (size_t)rows * sizeof(table->measured[0]));
    if (!table) return PyErr_NoMemory();
    table->owner = cells;
    table->cells = (const void *)PyBytes_AsString(cells);
    table->rows = rows;
    table->columns = columns;
    PyObject *capsule = PyCapsule_New(table, TABLE, free_table);
    if (!capsule) {
        free(table);
        return NULL;
    }
    Py_INCREF(cells);
    PyObject *ends = PyBytes_FromStringAndSize(NULL, 8 * rows), *result = NULL;
    if (ends) {
        int64_t number = 0, *end = (void *)PyBytes_AsString(ends);
        for (; number < rows && measure_row(table, number); number++)
            end[number] = table->measured[number].end;
        result = number < rows ? refuse("a row has an impossible number")
                               : PyTuple_Pack(2, capsule, ends);
        Py_DECREF(ends);
    }
    Py_DECREF(capsule);
    return result;
}

static int read_side(PyObject *tuple, void *into) {
    Side *side = into;
    PyObject *capsule, *buffers;
    long long start;
    if (!PyArg_Parse(tuple, "(OSL)", &capsule, &buffers, &start)) return 0;
    side->buffers = (const void *)PyBytes_AsString(buffers);
    side->buffer_count = PyBytes_Size(buffers) / (Py_ssize_t)sizeof(Buffer);
    side->start = start;
    return (side->table = PyCapsule_GetPointer(capsule, TABLE)) != NULL;
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *args) {
    Job job = {0};
    long long nbytes;
    int threads;
    Py_buffer stop;
    if (!PyArg_ParseTuple(args, "O&O&Liiw*", read_side, &job.source, read_side, &job.target,
                          &nbytes, &threads, &job.method, &stop))
        return NULL;
    job.nbytes = nbytes;
    job.stop = stop.len ? stop.buf : "";
    bool is_valid = fits(&job.source, nbytes) && fits(&job.target, nbytes);
    if (is_valid) {
        Py_BEGIN_ALLOW_THREADS
        run_job(&job, threads);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&stop);
    if (!is_valid) return refuse("a row lies outside its buffers");
    Py_RETURN_NONE;
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* Keeps the GIL, as the wait to get it back would count as part of a short copy. */
static PyObject *time_copy(PyObject *Py_UNUSED(module), PyObject *args) {
    Job job = {.stop = ""};
    long long nbytes;
    if (!PyArg_ParseTuple(args, "O&O&Li", read_side, &job.source, read_side, &job.target, &nbytes,
                          &job.method))
        return NULL;
    job.nbytes = nbytes;
    if (!fits(&job.source, nbytes) || !fits(&job.target, nbytes))
        return refuse("a row lies outside its buffers");
    double start = seconds_now();
    run_job(&job, 1);
    return PyFloat_FromDouble(seconds_now() - start);
}

static PyObject *method_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromLong(1 + (can_stream ? INTERLEAVED : PREFETCHED));
}

static PyObject *evict(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer memory;
    if (!PyArg_ParseTuple(args, "w*", &memory)) return NULL;
    evict_lines(memory.buf, memory.len);
    PyBuffer_Release(&memory);
    Py_RETURN_NONE;
}

/* This function is for net/tls_transport.py, and is here because this is our only C. */

enum { SSL_ERROR_NONE = 0, SSL_ERROR_WANT_READ = 2 };
typedef int (*SslRead)(void *ssl, void *into, int size);
typedef int (*SslGetError)(const void *ssl, int result);
typedef int (*BioWrite)(void *bio, const void *bytes, int size);

static PyObject *decrypt(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long ssl_read, ssl_get_error, bio_write, ssl, bio;
    int fd, error = SSL_ERROR_NONE;
    Py_buffer into;
    Py_ssize_t size = 0;
    if (!PyArg_ParseTuple(args, "(kkk)kkiw*", &ssl_read, &ssl_get_error, &bio_write, &ssl, &bio,
                          &fd, &into))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    while (size < into.len) {
        int room = (int)MIN(into.len - size, INT_MAX);
        int result = ((SslRead)ssl_read)((void *)ssl, (char *)into.buf + size, room);
        error = ((SslGetError)ssl_get_error)((void *)ssl, result);
        if (error == SSL_ERROR_NONE) {
            size += result;
            continue;
        }
        if (error != SSL_ERROR_WANT_READ) break;
        char records[128 << 10];
        ssize_t received = recv(fd, records, sizeof records, MSG_DONTWAIT);
        if (received <= 0) break;
        ((BioWrite)bio_write)((void *)bio, records, (int)received);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&into);
    return Py_BuildValue("ni", size, error);
}

static PyMethodDef functions[] = {
    {"prepare", prepare, METH_VARARGS, NULL},
    {"copy", copy, METH_VARARGS, NULL},
    {"decrypt", decrypt, METH_VARARGS, NULL},
    {"time_copy", time_copy, METH_VARARGS, NULL},
    {"method_count", method_count, METH_NOARGS, NULL},
    {"evict", evict, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "_kernel",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__kernel(void) {
    can_stream = has_streaming_stores();
    return PyModuleDef_Init(&module);
}
