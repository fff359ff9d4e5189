/* Device memory is mapped without access, and opened only while queued work is touching it. */
#include "tests/cuda/sim/sim.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static LIST_HEAD(, region) regions;
static struct region *open_regions;

struct region *region_add(struct region region)
{
	struct region *added = sim_calloc(sizeof(*added));

	*added = region;
	LIST_INSERT_HEAD(&regions, added, all);
	return added;
}

void region_remove(struct region *region)
{
	LIST_REMOVE(region, all);
	free(region);
}

static bool lies_within(const char *start, size_t length, const void *address, size_t size)
{
	uintptr_t offset = (uintptr_t)address - (uintptr_t)start;

	return start && offset < length && size <= length - offset;
}

bool region_holds(const struct region *region, const void *address, size_t size)
{
	return lies_within(region->start, region->size, address, size) ||
	       lies_within(region->host, region->size, address, size);
}

struct region *region_at(const void *address)
{
	struct region *region;

	LIST_FOREACH(region, &regions, all)
		if (region_holds(region, address, 1))
			break;
	return region;
}

struct region *region_overlapping_host(const char *start, size_t size)
{
	struct region *region;

	LIST_FOREACH(region, &regions, all)
		if (region->host && region->host < start + size &&
		    start < region->host + region->size)
			break;
	return region;
}

bool region_is_reachable(const struct region *region, CUcontext context)
{
	switch (region->kind) {
	case REGION_ALLOCATED:
		return region->owner == context ||
		       context->peers_enabled & 1U << region->owner->ordinal;
	case REGION_POOLED:
		return region->owner == context;
	default:
		return region->granted & 1U << context->ordinal;
	}
}

bool region_open(CUcontext context, const void *address, size_t size, const char *user)
{
	struct region *region;

	for (region = open_regions; region; region = region->next_open)
		if (lies_within(region->start, region->size, address, size))
			return true;

	region = region_at(address);
	if (!region || !lies_within(region->start, region->size, address, size) ||
	    !region_is_reachable(region, context)) {
		sim_fault(CUDA_ERROR_ILLEGAL_ADDRESS, "%s on cuda:%d touches %zu bytes at %p, %s",
			  user, context->ordinal, size, address,
			  !region ? "outside any memory that the driver knows"
			  : !region_holds(region, address, size) ? "across the end of an allocation"
			  : region->host ? "a host address, where it needs the device pointer"
					 : "which that GPU has no access to");
		return false;
	}
	if (!region->host && mprotect(region->start, region->size, PROT_READ | PROT_WRITE))
		abort();
	if (!region->host && region->owner != context && sim.peers == PEERS_LYING) {
		region->true_bytes = memcpy(sim_calloc(region->size), region->start, region->size);
		memset(region->start, JUNK, region->size);
	}
	region->next_open = open_regions;
	open_regions = region;
	return true;
}

void regions_close(void)
{
	for (; open_regions; open_regions = open_regions->next_open) {
		struct region *region = open_regions;

		if (region->true_bytes)
			memcpy(region->start, region->true_bytes, region->size);
		free(region->true_bytes);
		region->true_bytes = NULL;
		if (!region->host)
			mprotect(region->start, region->size, PROT_NONE);
	}
}
