/* Stands in for libnvidia-ml.so.1. Every answer comes from the file named by STAND_IN_DRIVER,
 * which driver.py changes while the library is in use. */
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* driver.py reads these two lists. */
enum host { EVENTS, COUNT, INIT_ERROR, HANG, CRASH, POLLS, HOST_FIELDS };
enum gpu {
    SERIAL, MODEL, MIG, ECC_CORRECTED, ECC_UNCORRECTED, REMAP_PENDING, REMAP_FAILED,
    RETIREMENT_PENDING, TEMPERATURE, OLD_TEMPERATURE, SLOWDOWN_TEMPERATURE, THROTTLE, OLD_THROTTLE,
    CLOCK, MAX_CLOCK, UTILIZATION, PCIE_KB_S, WIDTH, MAX_WIDTH, REPLAYS, NVLINKS, NVLINK_ERRORS,
    FABRIC_STATE, FABRIC_STATUS, RECOVERY, REGISTER, GPU_FIELDS
};
enum { MAX_GPUS = 16, RING = 64, LINKS = 18 };
enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, NOT_LOADED = 9, TIMEOUT = 10 };

typedef struct { int64_t value[GPU_FIELDS], error[GPU_FIELDS]; } Gpu;
typedef struct { int64_t gpu, type, data; } Event;
typedef struct { Gpu *parent; int index; } Mig;
static volatile struct { int64_t host[HOST_FIELDS]; Gpu gpus[MAX_GPUS]; Event ring[RING]; } *state;
static Mig migs[MAX_GPUS][8];
static int64_t events_read, registered[MAX_GPUS];

static int index_of(Gpu *gpu) { return gpu - (Gpu *)state->gpus; }

static void stall(void) {
    if (state->host[CRASH]) raise(SIGKILL);
    while (state->host[HANG]) usleep(20000);
}

#define ANSWER(field, out) (stall(), gpu->error[field] ?: (*(out) = gpu->value[field], 0))
#define GETTER(name, type, field) \
    int nvmlDeviceGet##name(Gpu *gpu, type *out) { return ANSWER(field, out); }
#define GETTER_OF(name, type, field) \
    int nvmlDeviceGet##name(Gpu *gpu, int which, type *out) { return ANSWER(field, out); }

int nvmlInitWithFlags(unsigned flags) {
    int file = open(getenv("STAND_IN_DRIVER") ?: "", O_RDWR);
    if (file < 0) return NOT_LOADED;
    state = mmap(0, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    stall();
    return state->host[INIT_ERROR];
}

int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return !snprintf(out, size, "0.0"); }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = state->host[COUNT], 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) {
    if (index >= state->host[COUNT]) return INVALID_ARGUMENT;
    *out = (Gpu *)&state->gpus[index];
    return (*out)->error[SERIAL];
}

int nvmlDeviceGetUUID(void *device, char *out, unsigned size) {
    Mig *mig = device >= (void *)migs && device < (void *)(migs + MAX_GPUS) ? device : 0;
    Gpu *gpu = mig ? mig->parent : device;
    snprintf(out, size, "%s-%08lx-0000-0000-0000-%012x", mig ? "MIG" : "GPU", gpu->value[SERIAL],
             mig ? mig->index : 0);
    return gpu->error[SERIAL];
}

int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) {
    snprintf(out, size, "Stand-in %ld", gpu->value[MODEL]);
    return gpu->error[MODEL];
}

typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char text[32]; } Pci;

int nvmlDeviceGetPciInfo_v3(Gpu *gpu, Pci *out) {
    out->bus = 0x3a + index_of(gpu);
    snprintf(out->text, sizeof out->text, "00000000:%02X:00.0", out->bus);
    return gpu->error[SERIAL];
}

int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, unsigned index, Mig **out) {
    if (index >= gpu->value[MIG]) return NOT_FOUND;
    *out = &migs[index_of(gpu)][index];
    **out = (Mig){gpu, index};
    return 0;
}

int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *out) { return *out = 7, gpu->error[MIG]; }

GETTER(RetiredPagesPendingStatus, unsigned, RETIREMENT_PENDING)
GETTER(CurrentClocksEventReasons, unsigned long long, THROTTLE)
GETTER(CurrentClocksThrottleReasons, unsigned long long, OLD_THROTTLE)
GETTER(UtilizationRates, unsigned, UTILIZATION)
GETTER(CurrPcieLinkWidth, unsigned, WIDTH)
GETTER(MaxPcieLinkWidth, unsigned, MAX_WIDTH)
GETTER(PcieReplayCounter, unsigned, REPLAYS)
GETTER_OF(Temperature, unsigned, OLD_TEMPERATURE)
GETTER_OF(TemperatureThreshold, unsigned, SLOWDOWN_TEMPERATURE)
GETTER_OF(ClockInfo, unsigned, CLOCK)
GETTER_OF(MaxClockInfo, unsigned, MAX_CLOCK)
GETTER_OF(PcieThroughput, unsigned, PCIE_KB_S)

int nvmlDeviceGetTemperatureV(Gpu *gpu, int *out) { return ANSWER(TEMPERATURE, out + 2); }

int nvmlDeviceGetTotalEccErrors(Gpu *gpu, int uncorrected, int lifetime, unsigned long long *out) {
    if (uncorrected && index_of(gpu) == 0) state->host[POLLS]++;
    return ANSWER(uncorrected ? ECC_UNCORRECTED : ECC_CORRECTED, out);
}

int nvmlDeviceGetRemappedRows(Gpu *gpu, unsigned *corrected, unsigned *uncorrected,
                              unsigned *pending, unsigned *failed) {
    return ANSWER(REMAP_PENDING, pending) ?: ANSWER(REMAP_FAILED, failed);
}

int nvmlDeviceGetNvLinkState(Gpu *gpu, unsigned link, unsigned *active) {
    if (link >= LINKS) return INVALID_ARGUMENT;
    *active = link < gpu->value[NVLINKS];
    return gpu->error[NVLINKS];
}

typedef struct { unsigned version; char cluster[16]; unsigned status, clique; char state; } Fabric;

int nvmlDeviceGetGpuFabricInfoV(Gpu *gpu, Fabric *out) {
    return ANSWER(FABRIC_STATE, &out->state) ?: ANSWER(FABRIC_STATUS, &out->status);
}

typedef struct { unsigned id, scope; int64_t time, latency; unsigned type, error; uint64_t value; } Field;

int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *fields) {
    for (Field *field = fields; field < fields + count; field++) {
        field->type = field->id == 230 ? 1 : 3;
        if (field->id == 230) field->error = ANSWER(RECOVERY, &field->value);
        else if (field->id == 208 && field->scope == 0) field->error = ANSWER(NVLINK_ERRORS, &field->value);
        else field->error = NOT_SUPPORTED;
    }
    return 0;
}

int nvmlEventSetCreate(void **out) { return events_read = state->host[EVENTS], *out = &events_read, 0; }

int nvmlDeviceRegisterEvents(Gpu *gpu, unsigned long long types, void *set) {
    return gpu->error[REGISTER] ?: (registered[index_of(gpu)] |= types, 0);
}

typedef struct { Gpu *gpu; unsigned long long type, data; unsigned instance, compute; } EventData;

int nvmlEventSetWait_v2(void *set, EventData *out, unsigned ms) {
    struct timespec patience = {ms / 1000, ms % 1000 * 1000000L};
    syscall(SYS_futex, &state->host[EVENTS], FUTEX_WAIT, (int)events_read, &patience);
    while (events_read < state->host[EVENTS]) {
        Event event = state->ring[events_read++ % RING];
        if (registered[event.gpu] & event.type) {
            *out = (EventData){(Gpu *)&state->gpus[event.gpu], event.type, event.data, -1, -1};
            return 0;
        }
    }
    return TIMEOUT;
}

void stand_in_wake(void *events) { syscall(SYS_futex, events, FUTEX_WAKE, INT_MAX); }
