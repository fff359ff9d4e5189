/* The fast paths, each tried for real in this process. */
#ifndef TOOLS_CLI_COMMANDS_FAST_PATHS_H
#define TOOLS_CLI_COMMANDS_FAST_PATHS_H

#include "tools/cli/render/text.h"

/*
 * Each gives an object with "name", "on", "why", and "fix": null if on, or if nothing would help.
 */
json_t *probe_io_uring(void);
json_t *probe_huge_pages(void);
json_t *probe_numa(void);
json_t *probe_vectors(void);

/* These start CUDA. */
json_t *probe_cuda(void);
json_t *probe_pinning(void);
json_t *probe_peer_access(void);

/* Each GPU, with "peers": how it reaches each of them. Empty without CUDA. */
json_t *describe_gpus(void);

#endif
