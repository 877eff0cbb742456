// An NVIDIA driver for the CUDA in FAKE_CUDA, as far as capturing and editing one graph goes.
// Like a real one, it gives each function in the form that the asker's version of CUDA has.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef size_t Node;  // Counted from one.
enum { MOST = 16, KERNEL = 0, MEMSET = 2, LOSSY_QUERY = 402, EDGE_DATA = 12030 };

static Node nodes, awaited[MOST], waiting;
static int types[MOST], is_gone[MOST];
// 1 for an edge, and 2 for one that lets a kernel start early.
static int edges[MOST][MOST];

static int version(void) { return atoi(getenv("FAKE_CUDA")); }

static int captured(int type, int edge) {
    types[++nodes] = type;
    for (size_t n = 0; n < waiting; n++) edges[awaited[n]][nodes] = edge;
    awaited[0] = nodes, waiting = 1;
    return 0;
}

static int neighbours(Node node, int later, int has_data, Node *found, size_t *count) {
    size_t n = 0;
    for (Node other = 1; other <= nodes; other++) {
        int edge = is_gone[other] ? 0 : later ? edges[node][other] : edges[other][node];
        if (edge == 2 && !has_data) return LOSSY_QUERY;
        if (edge && found) found[n] = other;
        n += edge > 0;
    }
    *count = n;
    return 0;
}

int cuDriverGetVersion(int *found) { return *found = version(), 0; }
static int succeed(void) { return 0; }
static int give_handle(void **handle) { return *handle = types, 0; }
static int end_capture(void *stream, void **graph) { return give_handle(graph); }
static int card(int *device, int index) { return *device = index, 0; }
static int allocate(void **host, size_t size) { return !(*host = calloc(size, 1)); }
static int map(void **device, void *host) { return *device = host, 0; }
static int retain(void **context, int device) {
    return printf("context%d ", device), fflush(stdout), give_handle(context);
}
static int fill(void) { return captured(MEMSET, 1); }

static int launch(unsigned *config) {
    int is_early = config[12];  // Its number of attributes.
    return is_early && version() < EDGE_DATA ? 801 : captured(KERNEL, 1 + is_early);
}

static int info(void *stream, int *status, void *id, void *graph, Node **last, size_t *count) {
    return *status = 1, *last = awaited, *count = waiting, 0;
}
static int info_data(void *s, int *status, void *id, void *g, Node **last, void **data, size_t *n) {
    static long long plain[MOST];
    return *data = plain, info(s, status, id, g, last, n);
}

static int update(void *stream, Node *given, size_t count, unsigned flags) {
    return memcpy(awaited, given, (waiting = count) * sizeof(Node)), flags != 1;
}
static int update_data(void *stream, Node *given, void *data, size_t count, unsigned flags) {
    return update(stream, given, count, flags);
}

static int earlier(Node x, Node *found, size_t *n) { return neighbours(x, 0, 0, found, n); }
static int later(Node x, Node *found, size_t *n) { return neighbours(x, 1, 0, found, n); }
static int earlier_data(Node x, Node *to, void *d, size_t *n) { return neighbours(x, 0, 1, to, n); }
static int later_data(Node x, Node *to, void *d, size_t *n) { return neighbours(x, 1, 1, to, n); }

static int join(void *graph, Node *from, Node *to, size_t count) {
    return edges[*from][*to] = 1, count != 1;
}
static int join_data(void *graph, Node *from, Node *to, void *data, size_t count) {
    return join(graph, from, to, count);
}

static int list(void *graph, Node *found, size_t *count) {
    for (Node n = 0; found && n < nodes; n++) found[n] = n + 1;
    return *count = nodes, 0;
}

static int type_of(Node node, int *type) { return *type = types[node], 0; }
static int remove_node(Node node) { return is_gone[node] = 1, 0; }

static int memset_of(Node node, size_t *params) {
    // The address and the pitch, the value and the size of an element, the width and the height.
    size_t four_bytes[] = {256, 0, (size_t)1 << 32, 4, 1};
    return memcpy(params, four_bytes, sizeof four_bytes), 0;
}

static int add_kernel(Node *node, void *graph, Node *before, size_t count) {
    update(0, before, count, 1), captured(KERNEL, 1);
    return *node = nodes, 0;
}

static int instantiate(void **handle) {
    for (Node from = 1; from <= nodes; from++)
        for (Node to = 1; to <= nodes; to++)
            if (edges[from][to] && !is_gone[from] && !is_gone[to])
                printf("%zu%s%zu ", from, edges[from][to] == 2 ? "~" : ">", to);
    fflush(stdout);
    return give_handle(handle);
}

static const struct { const char *name; void *plain, *with_data; } FUNCTIONS[] = {
    {"cuDriverGetVersion", cuDriverGetVersion},
    {"cuDeviceGet", card},
    {"cuDevicePrimaryCtxRetain", retain},
    {"cuCtxSetCurrent", succeed},
    {"cuMemHostAlloc", allocate},
    {"cuMemHostGetDevicePointer", map},
    {"cuMemFreeHost", succeed},
    {"cuModuleLoadData", give_handle},
    {"cuModuleGetFunction", give_handle},
    {"cuModuleUnload", succeed},
    {"cuLaunchKernelEx", launch},
    {"cuMemsetD8Async", fill},
    {"cuStreamBeginCapture", succeed},
    {"cuStreamEndCapture", end_capture},
    {"cuStreamGetCaptureInfo", info, info_data},
    {"cuStreamUpdateCaptureDependencies", update, update_data},
    {"cuGraphGetNodes", list},
    {"cuGraphNodeGetType", type_of},
    {"cuGraphMemsetNodeGetParams", memset_of},
    {"cuGraphNodeGetDependencies", earlier, earlier_data},
    {"cuGraphNodeGetDependentNodes", later, later_data},
    {"cuGraphAddKernelNode", add_kernel},
    {"cuGraphAddDependencies", join, join_data},
    {"cuGraphDestroyNode", remove_node},
    {"cuGraphInstantiateWithFlags", instantiate},
    {"cuGraphDestroy", succeed},
    {"cuGraphExecDestroy", succeed},
};

int cuGetProcAddress_v2(const char *name, void **found, int asked, long long flags, int *status) {
    *found = 0;
    if (asked > version()) return 1;
    for (size_t n = 0; n < sizeof FUNCTIONS / sizeof *FUNCTIONS; n++)
        if (!strcmp(name, FUNCTIONS[n].name))
            *found = asked >= EDGE_DATA && FUNCTIONS[n].with_data ? FUNCTIONS[n].with_data
                                                                  : FUNCTIONS[n].plain;
    return 0;
}
