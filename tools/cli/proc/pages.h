#ifndef TOOLS_CLI_PROC_PAGES_H
#define TOOLS_CLI_PROC_PAGES_H

#include "tools/cli/render/text.h"

/*
 * Where the pages of a file in memory really are: sets "nodes", the bytes on each NUMA node by its
 * number, "policy" and "huge" in `row`. Sets nothing for a file on disk, or one with holes.
 */
void observe_pages(json_t *row, int fd);

#endif
