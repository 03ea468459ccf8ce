/* Decode a region of a JPEG with the libjpeg-turbo that the process has already loaded. */
#ifndef HL_JPEG_H
#define HL_JPEG_H

#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The library is found at run time, so there is no jpeglib.h to build with. These are the leading
 * members of its structures, which are the same in every version of its binary interface. The
 * library checks the version and the size that we state, and `rest` exceeds any that we do. */
typedef struct hl_jpeg hl_jpeg;

typedef struct {
    void (*error_exit)(hl_jpeg *);
    void (*emit_message)(hl_jpeg *, int level);
    void (*output_message)(hl_jpeg *);
    void (*format_message)(hl_jpeg *, char *text);
    char rest[256];
} hl_jpeg_errors;

struct hl_jpeg {
    /* jpeg_decompress_struct */
    hl_jpeg_errors *err;
    void *mem, *progress, *client_data;
    int is_decompressor, global_state;
    void *src;
    unsigned width, height;
    int components, color_space, out_color_space;
    char rest[1024];
    /* ours */
    hl_jpeg_errors errors;
    jmp_buf escape;
    bool has_end_marker;
    char message[200];
};

/* Look for libjpeg-turbo among the libraries that the loaded library at `path` uses. */
bool hl_jpeg_bind(const char *path);

/* Tell whether the library is bound, and can decode a region of the JPEG in these bytes. */
bool hl_jpeg_readable(const uint8_t *data, size_t nbytes);

/* Read the header. On false, here and below, `message` has the cause. Always close afterwards. */
bool hl_jpeg_open(hl_jpeg *jpeg, const uint8_t *data, size_t nbytes);

/* Decode rows [top, bottom), and at least columns [*left, *right), which are widened to those
 * that were. `out` has room for one more row, all at the image's width. `channels` is 1, 3 or 4. */
bool hl_jpeg_read(hl_jpeg *jpeg, int channels, int64_t top, int64_t bottom, int64_t *left,
                  int64_t *right, uint8_t *out);

void hl_jpeg_close(hl_jpeg *jpeg);

#endif
