/*
 * The simulated CUDA driver: a libcuda.so.1 for tests, never installed, and stricter than hardware.
 *
 *  - Queued work runs when something waits for it, and then only what that wait depends on; or else
 *    a millisecond later, newest stream first. cuLaunchHostFunc() holds a stream up.
 *  - The host faults on device memory. A kernel that touches what its GPU cannot reach, or is out
 * of bounds or misaligned, is reported on stderr, and ends every context as it would on a GPU.
 *  - A call needs its stream's or its event's own context to be current. Using a stream that has
 *    been destroyed aborts the process.
 *  - Calls that may synchronise do. Freeing, unmapping, unregistering and loading kernels wait for
 *    the whole context, and cuMemSetAccess() for the legacy stream. What they free goes first.
 *  - A call from shmbuf's progress thread aborts the process.
 *  - A graph capture records nothing, but is invalidated by the calls that would invalidate it.
 *
 * cuInit() reads the environment:
 *
 *   CUSIM_DEVICES         1 to 8; 2 if unset. CUDA_VISIBLE_DEVICES picks among them by number
 *   CUSIM_PEERS           full (if unset), partial (0-1, 2-3, ...), absent, or lying: offered, but
 *                         reads give junk and writes are lost
 *   CUSIM_MEMORY_MIB      what one process may allocate on each; 4096 if unset
 *   CUSIM_DRIVER_VERSION  such as 12020; the toolkit's if unset
 *   CUSIM_MAPPING_WAITS   1: cuMemSetAccess() waits for the whole context too
 *
 * Tests find the functions below with dlsym(), and so also learn that the driver is simulated.
 */
#ifndef TESTS_CUDA_CUSIM_H
#define TESTS_CUDA_CUSIM_H

/* Calls so far to the driver functions whose names begin with `prefix`, such as "cuMemMap". */
long cusim_calls(const char *prefix);

/*
 * Have the nth call from now, counting from 1, fail with `error`; 0 cancels. A call that frees
 * something still does. Returns whether the failure that was set before is still to come.
 */
int cusim_fail_call(long nth, int error);

/* End every context with `error`, as a faulty kernel does. */
void cusim_break(int error);

/* Handles, reservations, mappings, registrations, device allocations and pushed contexts. */
long cusim_live_objects(void);

/* Bytes that copies have moved to or from host memory that is not pinned. */
long cusim_pageable_bytes(void);

#endif
