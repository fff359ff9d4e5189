#ifndef TOOLS_CLI_RENDER_PROMETHEUS_H
#define TOOLS_CLI_RENDER_PROMETHEUS_H

#include <jansson.h>

/* The report of `ls`, in the text exposition format. */
void print_prometheus(const json_t *report);

#endif
