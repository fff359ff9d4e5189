/* Devices: what they are, and their primary contexts, which PyTorch uses too. */
#include "cudadrv/driver.h"
#include "shmbuf/base/util.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct gpu gpus[SHMBUF_CUDA_MAX_DEVICES];
static pthread_mutex_t open_lock = PTHREAD_MUTEX_INITIALIZER;

static int check_device(int device)
{
	int err = driver_start();

	if (err)
		return err;
	if (device <= SHMBUF_CPU)
		return fail(EINVAL, "this call needs a GPU, not the host");
	if (device > cu.device_count)
		return fail(ENODEV, "there is no cuda:%d; this process sees %d GPU%s",
			    SHMBUF_CUDA_ORDINAL(device), cu.device_count,
			    cu.device_count == 1 ? "" : "s");
	return 0;
}

int device_handle(int device, CUdevice *out)
{
	int err = check_device(device);

	return err ? err : CU(DeviceGet, out, SHMBUF_CUDA_ORDINAL(device));
}

struct gpu *device_gpu(int device)
{
	return &gpus[SHMBUF_CUDA_ORDINAL(device)];
}

static int open_gpu(struct gpu *gpu, int device)
{
	int multiprocessors, err = device_handle(device, &gpu->handle);

	if (!err)
		err = CU(DeviceTotalMem, &gpu->memory, gpu->handle);
	if (!err)
		err = CU(DeviceGetAttribute, &multiprocessors,
			 CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu->handle);
	if (!err && !gpu->context)
		err = CU(DevicePrimaryCtxRetain, &gpu->context, gpu->handle);
	if (!err)
		err = CU(CtxPushCurrent, gpu->context);
	if (err)
		return err;
	err = CU(StreamCreate, &gpu->own_stream, CU_STREAM_NON_BLOCKING);
	device_leave();
	if (err)
		return err;
	gpu->device = device;
	gpu->multiprocessors = multiprocessors;
	pthread_mutex_init(&gpu->lock, NULL);
	gpu->is_open = true;
	return 0;
}

int device_enter_context(int device, struct gpu **out)
{
	int err = check_device(device);

	if (err)
		return err;

	struct gpu *gpu = device_gpu(device);

	if (unlikely(!gpu->is_open)) {
		pthread_mutex_lock(&open_lock);
		err = gpu->is_open ? 0 : open_gpu(gpu, device);
		pthread_mutex_unlock(&open_lock);
	}
	if (out)
		*out = gpu;
	return err ? err : CU(CtxPushCurrent, gpu->context);
}

int device_enter(int device, struct gpu **out)
{
	int err = device_enter_context(device, out);

	if (!err && unlikely(!device_gpu(device)->kernels_tried))
		kernels_load(device_gpu(device));
	return err;
}

void device_leave(void)
{
	CUcontext popped;

	cu.CtxPopCurrent(&popped);
}

int device_in_use(int device, bool *in_use)
{
	CUdevice handle;
	unsigned flags;
	int active = device_gpu(device)->is_open;
	int err = active ? 0 : device_handle(device, &handle);

	if (!active && !err)
		err = CU(DevicePrimaryCtxGetState, handle, &flags, &active);
	*in_use = active;
	return err;
}

int device_uuid(int device, uint8_t uuid[16])
{
	CUdevice handle;
	int err = device_handle(device, &handle);

	return err ? err : CU(DeviceGetUuid, (CUuuid *)uuid, handle);
}

static void format_uuid(char text[48], const uint8_t uuid[16])
{
	text += sprintf(text, "GPU");
	for (int i = 0; i < 16; i++) {
		bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;

		text += sprintf(text, starts_group ? "-%02x" : "%02x", uuid[i]);
	}
}

int device_by_uuid(const uint8_t uuid[16], int *device)
{
	char name[48];
	uint8_t candidate[16];
	int err = driver_start();

	for (int i = 0; !err && i < cu.device_count; i++) {
		err = device_uuid(SHMBUF_CUDA(i), candidate);
		if (!err && !memcmp(candidate, uuid, sizeof(candidate))) {
			*device = SHMBUF_CUDA(i);
			return 0;
		}
	}
	format_uuid(name, uuid);
	if (err)
		return fail_within(err, "the memory is on %s", name);
	return fail(ENODEV,
		    "the memory is on %s, which this process cannot see; add that GPU to "
		    "CUDA_VISIBLE_DEVICES or to the container, or send from host memory",
		    name);
}

/* In lower case, as sysfs spells it. */
static int read_pci_address(CUdevice handle, char address[16])
{
	int err = CU(DeviceGetPCIBusId, address, 16, handle);

	for (char *letter = address; !err && *letter; letter++)
		*letter = (char)tolower((unsigned char)*letter);
	return err;
}

static int node_of_pci_address(const char *address)
{
	char path[64], line[16];

	snprintf(path, sizeof(path), "/sys/bus/pci/devices/%s/numa_node", address);

	FILE *file = fopen(path, "re");

	if (!file)
		return -1;

	int node = fgets(line, sizeof(line), file) ? (int)strtol(line, NULL, 10) : -1;

	fclose(file);
	return node;
}

int device_numa_node(int device, int *node)
{
	CUdevice handle;
	char address[16];
	int err = device_handle(device, &handle);

	if (!err)
		err = read_pci_address(handle, address);
	if (!err)
		*node = node_of_pci_address(address);
	return err;
}

int shmbuf_cuda_device_count(void)
{
	int err = driver_start();

	return err ? err : cu.device_count;
}

int shmbuf_cuda_describe_device(int device, struct shmbuf_cuda_device_info *out)
{
	struct shmbuf_cuda_device_info info = { 0 };
	int has_vmm = 0, has_fd = 0;
	const struct {
		CUdevice_attribute name;
		int *value;
	} attributes[] = {
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &info.major },
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &info.minor },
		{ CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &info.multiprocessors },
		{ CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, &has_vmm },
		{ CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, &has_fd },
	};
	CUdevice handle;
	uint8_t uuid[16];
	size_t memory;
	int err = device_handle(device, &handle);

	for (size_t i = 0; !err && i < ARRAY_SIZE(attributes); i++)
		err = CU(DeviceGetAttribute, attributes[i].value, attributes[i].name, handle);
	if (!err)
		err = CU(DeviceGetName, info.name, sizeof(info.name), handle);
	if (!err)
		err = CU(DeviceTotalMem, &memory, handle);
	if (!err)
		err = device_uuid(device, uuid);
	if (!err)
		err = read_pci_address(handle, info.pci_address);
	if (err)
		return err;
	format_uuid(info.uuid, uuid);
	info.memory = memory;
	info.numa_node = node_of_pci_address(info.pci_address);
	info.shareable = has_vmm && has_fd;
	*out = info;
	return 0;
}

int shmbuf_cuda_describe_driver(struct shmbuf_cuda_driver_info *out)
{
	struct shmbuf_cuda_device_info first;
	int err = shmbuf_cuda_describe_device(SHMBUF_CUDA(0), &first);

	if (!err)
		*out = (struct shmbuf_cuda_driver_info){
			.version = cu.version,
			.devices = cu.device_count,
			.simulated = strstr(first.name, "Simulated") != NULL,
		};
	return err;
}
