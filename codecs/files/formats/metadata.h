/* A message's meta and structure as the metadata of safetensors: a JSON object of strings. */
#ifndef CODECS_FILES_FORMATS_METADATA_H
#define CODECS_FILES_FORMATS_METADATA_H

#include "codecs/files/formats/json.h"
#include "codecs/files/formats/printer.h"

#include <shmbuf/message.h>

/* `text` is one well-formed value. */
int read_metadata(struct shmbuf_message *table, struct json text);
int print_metadata(struct printer *printer, const struct shmbuf_message *table);

/* The same for the structure alone: from any object, and as one member of an object. */
int read_structure(struct shmbuf_message *table, struct json object);
int print_structure(struct printer *printer, const char *structure);

#endif
