/* Serves the kernels over a pipe, so that the tests can reach those of another processor.
   kernels.py is the other end. */
#include <stdio.h>
#include <stdlib.h>

#include "float_mode.h"
#include "parallel.h"

int main(void) {
    const te_kernels *kernels = te_supported_kernels(0);
    struct {
        int64_t encoding, size, count, flush_subnormals;
        double table[256];
    } request;
    uint64_t mode = te_get_float_mode();

    printf("%s\n", kernels->name);
    while (fflush(stdout) == 0 && fread(&request, sizeof request, 1, stdin) == 1) {
        size_t bytes = (size_t)(request.size * request.count);
        char *memory = malloc(bytes + 1); /* the data starts at 1, so it is never aligned */
        if (!memory || fread(memory + 1, 1, bytes, stdin) != bytes) return 1;

        te_view view = {.data = memory + 1,
                        .dtype = {(te_encoding)request.encoding, (int)request.size, request.table},
                        .ndim = 1, .numel = request.count,
                        .shape = {request.count}, .strides = {request.size}};
        te_cursor cursor;
        te_summary summary;
        te_statistics result = {0};
        int64_t histogram[TE_HISTOGRAM_BINS] = {0};
        te_set_float_mode(request.flush_subnormals ? mode | TE_FLUSH_BITS : mode);
        te_cursor_open(&cursor, &view, 1);
        te_summary_open(&summary, kernels, histogram);
        te_summary_add_all(&summary, &view.dtype, &cursor, (te_pool){NULL, 1});
        te_summary_finish(&summary, &result);
        fwrite(&result, sizeof result, 1, stdout);
        for (int bin = 0; bin < TE_HISTOGRAM_BINS; bin++)
            if (histogram[bin]) printf("%d %lld ", bin - TE_HISTOGRAM_ZERO, (long long)histogram[bin]);
        printf("\n");
        free(memory);
    }
    return 0;
}
