/* Running steps on a GPU. */
#ifndef OPS_GPU_LAUNCH_H
#define OPS_GPU_LAUNCH_H

#include "cudadrv/gpu.h"
#include "ops/step.h"

int gpu_run_step(struct gpu_call *call, const struct step *step);

/* One launch, in which block i runs `steps[starts[i]]` up to the next start. Both are on the GPU.
 */
int gpu_run_calls(struct gpu_call *call, const struct step *steps, const uint32_t *starts,
		  size_t count);

#endif
