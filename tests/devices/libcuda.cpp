// Takes the place of the CUDA driver's library. NVIDIA's bindings ask it for each function's address.

extern "C" {
void *(*resolve)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int, unsigned long long, int *status) {
    *function = resolve(name);
    if (status) *status = !*function;
    return 0;
}
}
