#include "jpeg.h"

#include <dlfcn.h>
#include <string.h>

enum { GRAYSCALE = 1, RGB = 2, RGBA = 12 }; /* J_COLOR_SPACE */
enum { LOSSLESS_FRAME = 0xC3, START_OF_SCAN = 0xDA }; /* markers */
enum { MARGIN = 4 };  /* columns: colour is interpolated from neighbours, which an edge lacks */
enum { AT_ONCE = 4 }; /* rows: the most that the library makes in a call */

static struct {
    hl_jpeg_errors *(*std_error)(hl_jpeg_errors *);
    void (*CreateDecompress)(hl_jpeg *, int version, size_t size);
    void (*destroy_decompress)(hl_jpeg *);
    void (*mem_src)(hl_jpeg *, const uint8_t *, unsigned long);
    int (*read_header)(hl_jpeg *, int require_image);
    int (*start_decompress)(hl_jpeg *);
    void (*crop_scanline)(hl_jpeg *, unsigned *left, unsigned *width);
    unsigned (*skip_scanlines)(hl_jpeg *, unsigned);
    unsigned (*read_scanlines)(hl_jpeg *, uint8_t **, unsigned);
    int version; /* 0 until bound */
    size_t size;
} lib;

static void on_error(hl_jpeg *jpeg) {
    jpeg->err->format_message(jpeg, jpeg->message);
    longjmp(jpeg->escape, 1);
}

/* Where data is missing or damaged the library only warns, and makes up pixels. The numbers of its
 * messages vary with the version, and their texts do not. */
static void on_message(hl_jpeg *jpeg, int level) {
    if (level >= 0) return;
    const char *text = jpeg->message;
    jpeg->err->format_message(jpeg, jpeg->message);
    if (strstr(text, "Premature end") || (strstr(text, "Corrupt") && !strstr(text, "extraneous")))
        longjmp(jpeg->escape, 1);
}

static bool create(hl_jpeg *jpeg, int version, size_t size) {
    jpeg->err = lib.std_error(&jpeg->errors);
    jpeg->errors.error_exit = on_error;
    jpeg->errors.emit_message = on_message;
    if (setjmp(jpeg->escape)) return false;
    lib.CreateDecompress(jpeg, version, size);
    return true;
}

bool hl_jpeg_bind(const char *path) {
    static const int interfaces[][2] = {{62, 632}, {80, 656}}; /* version, bytes on 64-bit Linux */
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
#define FIND(name) (*(void **)&lib.name = dlsym(library, "jpeg_" #name))
    if (!(library && FIND(std_error) && FIND(CreateDecompress) && FIND(destroy_decompress) &&
          FIND(mem_src) && FIND(read_header) && FIND(start_decompress) && FIND(crop_scanline) &&
          FIND(skip_scanlines) && FIND(read_scanlines)))
        return false;
    for (int k = 0; k < 2 && !lib.version; k++) {
        hl_jpeg jpeg;
        /* The library itself refuses a version or a size that is not its own. */
        if (create(&jpeg, interfaces[k][0], interfaces[k][1])) {
            lib.size = interfaces[k][1];
            lib.version = interfaces[k][0];
            hl_jpeg_close(&jpeg);
        }
    }
    return lib.version;
}

/* Walk the segments up to the frame's header. The library cannot crop what is coded losslessly. */
static bool lossless(const uint8_t *data, size_t nbytes) {
    for (size_t at = 2; at + 4 <= nbytes && data[at] == 0xFF && data[at + 1] != START_OF_SCAN;
         at += 2 + (data[at + 2] << 8 | data[at + 3]))
        if (data[at + 1] == LOSSLESS_FRAME) return true;
    return false;
}

bool hl_jpeg_readable(const uint8_t *data, size_t nbytes) {
    return lib.version && nbytes > 3 && !memcmp(data, "\xFF\xD8\xFF", 3) && !lossless(data, nbytes);
}

bool hl_jpeg_open(hl_jpeg *jpeg, const uint8_t *data, size_t nbytes) {
    jpeg->has_end_marker = !memcmp(data + nbytes - 2, "\xFF\xD9", 2);
    if (!create(jpeg, lib.version, lib.size)) return false;
    if (setjmp(jpeg->escape)) return false;
    lib.mem_src(jpeg, data, nbytes);
    lib.read_header(jpeg, true);
    return true;
}

/* The library gives no rows only past the image's end, and warns of it. */
static void read_rows(hl_jpeg *jpeg, int64_t count, size_t pitch, uint8_t *out) {
    uint8_t *rows[AT_ONCE];
    for (int64_t y = 0; y < count;) {
        int wanted = count - y < AT_ONCE ? count - y : AT_ONCE;
        for (int k = 0; k < wanted; k++) rows[k] = out + (y + k) * pitch;
        unsigned made = lib.read_scanlines(jpeg, rows, wanted);
        if (!made) on_error(jpeg);
        y += made;
    }
}

bool hl_jpeg_read(hl_jpeg *jpeg, int channels, int64_t top, int64_t bottom, int64_t *left,
                  int64_t *right, uint8_t *out) {
    if (setjmp(jpeg->escape)) return false;
    jpeg->out_color_space = channels == 1 ? GRAYSCALE : channels == 3 ? RGB : RGBA;
    lib.start_decompress(jpeg);
    unsigned first = *left > MARGIN ? *left - MARGIN : 0;
    unsigned width = (*right + MARGIN < jpeg->width ? *right + MARGIN : jpeg->width) - first;
    lib.crop_scanline(jpeg, &first, &width);
    *left = first;
    *right = first + width;
    size_t pitch = (size_t)width * channels;
    if (top) lib.skip_scanlines(jpeg, top);
    read_rows(jpeg, bottom - top, pitch, out);
    /* A file with no end marker may be truncated below the region, so decode its last row too. */
    if (!jpeg->has_end_marker && bottom < jpeg->height) {
        lib.skip_scanlines(jpeg, jpeg->height - bottom - 1);
        read_rows(jpeg, 1, pitch, out + (bottom - top) * pitch);
    }
    return true;
}

void hl_jpeg_close(hl_jpeg *jpeg) { lib.destroy_decompress(jpeg); }
