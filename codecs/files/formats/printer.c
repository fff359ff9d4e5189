/* Printing JSON's numbers and strings. */
#include "codecs/files/formats/printer.h"

#include "codecs/files/formats/json.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

void print_bytes(struct printer *printer, const void *data, size_t size)
{
	printer->size += size;
	if (printer->output && !printer->err)
		printer->err = output_write(printer->output, data, size);
}

void print(struct printer *printer, const char *text)
{
	print_bytes(printer, text, strlen(text));
}

void print_integer(struct printer *printer, const char *before, int64_t value)
{
	char text[24];

	print(printer, before);
	print_bytes(printer, text, snprintf(text, sizeof(text), "%" PRId64, value));
}

void print_hex(struct printer *printer, unsigned char byte)
{
	print_bytes(printer, (char[]){ HEX_DIGITS[byte / 16], HEX_DIGITS[byte % 16] }, 2);
}

bool print_string(struct printer *printer, const char *text)
{
	const char *end = text + strlen(text), *plain = text;

	print(printer, "\"");
	for (size_t length; text < end; text += length) {
		length = utf8_length(text, end);
		if (!length)
			return false;
		if ((unsigned char)*text >= ' ' && *text != '"' && *text != '\\')
			continue;
		print_bytes(printer, plain, text - plain);
		print(printer, "\\u00");
		print_hex(printer, *text);
		plain = text + 1;
	}
	print(printer, plain);
	print(printer, "\"");
	return true;
}
