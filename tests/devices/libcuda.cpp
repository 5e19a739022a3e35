// Takes the place of the CUDA driver's library. NVIDIA's bindings ask it for each function's address.

#include "../../tevent/_core/c/dlpack.h"

extern "C" {
void *(*resolve)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int, unsigned long long, int *status) {
    *function = resolve(name);
    if (status) *status = !*function;
    return 0;
}

// A DLPack exchange API like `real`, by which every tensor lies on the first GPU.
const te_dl_exchange *on_a_gpu(const te_dl_exchange *real) {
    static te_dl_exchange original = *real, api = *real;
    api.describe = [](void *object, te_dl_tensor *out) {
        int status = original.describe(object, out);
        out->device_type = 2, out->device_id = 0;
        return status;
    };
    api.current_stream = [](int32_t, int32_t, void **out) { return *out = nullptr, 0; };
    return &api;
}
}
