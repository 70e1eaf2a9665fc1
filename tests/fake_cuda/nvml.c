// A stand-in for NVML, with one GPU that is too hot, and that has a double-bit ECC error once the run has begun.

#include <string.h>

enum { SUCCESS = 0, TIMEOUT = 10, UNCORRECTED = 1, XID_EVENT = 8, THERMAL_SLOWDOWN = 0x40 };

typedef struct {
    void* device;
    unsigned long long type, data;
    unsigned gpu_instance, compute_instance;
} Event;

static int gpu, times_asked, has_told;

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlEventSetCreate(void** set) { return *set = &gpu, SUCCESS; }
int nvmlDeviceRegisterEvents(void* device, unsigned long long types, void* set) { return types != XID_EVENT; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return strncpy(text, "570.1", size), SUCCESS; }
int nvmlDeviceGetTemperature(void* device, int sensor, unsigned* celsius) { return *celsius = 91, SUCCESS; }
int nvmlDeviceGetCurrentClocksThrottleReasons(void* device, unsigned long long* why) { return *why = THERMAL_SLOWDOWN, SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
    times_asked++;
    *device = &gpu;
    return strncmp(uuid, "GPU-", 4) != 0 || strlen(uuid) != 40;
}

int nvmlDeviceGetTotalEccErrors(void* device, int kind, int counter, unsigned long long* count) {
    *count = kind == UNCORRECTED ? 3 + (times_asked > 1) : 17;
    return SUCCESS;
}

int nvmlEventSetWait_v2(void* set, Event* event, unsigned milliseconds) {
    if (times_asked < 2 || has_told++) return TIMEOUT;
    *event = (Event){&gpu, XID_EVENT, 48, 0, 0};
    return SUCCESS;
}
