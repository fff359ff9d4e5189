/* Prints JSON text to an output, or only measures it. */
#ifndef CODECS_FILES_FORMATS_PRINTER_H
#define CODECS_FILES_FORMATS_PRINTER_H

#include "codecs/files/io/output.h"

struct printer {
	struct output *output; /* NULL to measure */
	uint64_t size;
	int err; /* of the first write that failed */
};

void print_bytes(struct printer *printer, const void *data, size_t size);
void print(struct printer *printer, const char *text);
void print_integer(struct printer *printer, const char *before, int64_t value);
void print_hex(struct printer *printer, unsigned char byte);

/* With quotes and escapes. Returns whether `text` is UTF-8. */
bool print_string(struct printer *printer, const char *text);

#endif
