/* Loading the driver, and turning its errors into ours. */
#include "cudadrv/driver.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"

#include <dlfcn.h>

struct driver cu;

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool started;
static bool started_by_ancestor;
static _Atomic CUresult sticky_result;

ON_FORK_CHILD(disown_driver)
{
	start_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	started_by_ancestor |= started;
	started = false;
}

bool result_is_sticky(CUresult result)
{
	/* By number, since older toolkits lack some of the names. */
	int code = (int)result;

	return code == 214 || code == 226 || code == 700 || code == 702 || code == 710 ||
	       (code >= 714 && code <= 719) || code == 721 || code == 810 || code == 911;
}

int driver_fail(CUresult result, const char *call)
{
	const char *name = NULL, *text = NULL;
	CUresult none = CUDA_SUCCESS;

	if (result_is_sticky(result))
		atomic_compare_exchange_strong(&sticky_result, &none, result);
	cu.GetErrorName(result, &name);
	cu.GetErrorString(result, &text);
	return fail(result == CUDA_ERROR_OUT_OF_MEMORY ? ENOMEM : EIO,
		    "%s failed with %s (%d): %s%s", call, name ? name : "an unknown error", result,
		    text ? text : "no description",
		    result_is_sticky(result) ? "; this process cannot use a GPU until it restarts"
					     : "");
}

int driver_health(void)
{
	return driver_check(atomic_load_explicit(&sticky_result, memory_order_relaxed),
			    "earlier GPU work");
}

static int resolve_calls(void *library)
{
#define DESCRIBE_CALL(name, version) { "cu" #name, version, (void **)&cu.name },
	static const struct {
		const char *name;
		int version;
		void **pointer;
	} calls[] = { DRIVER_CALLS(DESCRIBE_CALL) };
	PFN_cuDriverGetVersion_v2020 get_version = dlsym(library, "cuDriverGetVersion");
	PFN_cuGetProcAddress_v12000 get_address = dlsym(library, "cuGetProcAddress_v2");

	if (!get_version || get_version(&cu.version))
		return fail(ENODEV, "no GPU: libcuda.so.1 is a stub, not a driver");
	if (!get_address || cu.version < OLDEST_DRIVER)
		return fail(ENODEV,
			    "the NVIDIA driver is for CUDA %d.%d; shmbuf needs 12.0 or later",
			    cu.version / 1000, cu.version % 1000 / 10);
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		CUdriverProcAddressQueryResult found;

		if (calls[i].version > cu.version)
			continue;
		if (get_address(calls[i].name, calls[i].pointer, calls[i].version,
				CU_GET_PROC_ADDRESS_LEGACY_STREAM, &found))
			*calls[i].pointer = NULL;
		if (!*calls[i].pointer && calls[i].version <= OLDEST_DRIVER)
			return fail(ENODEV, "the NVIDIA driver lacks %s", calls[i].name);
	}
	return 0;
}

static int refuse_after_fork(void)
{
	return fail(ENODEV, "CUDA was started before this process was forked, so it cannot use a "
			    "GPU; fork earlier, or start the process with exec or spawn");
}

static int start(void)
{
	if (started_by_ancestor)
		return refuse_after_fork();

	/* Never closed: the driver's threads outlive any use of it. */
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);

	if (!library)
		return fail(ENODEV, "no GPU: the NVIDIA driver is not installed (%s)", dlerror());

	int err = resolve_calls(library);

	if (err)
		return err;

	CUresult result = cu.Init(0);

	if (result == CUDA_ERROR_NOT_INITIALIZED)
		return refuse_after_fork();
	if (driver_check(result, "cuInit") || CU(DeviceGetCount, &cu.device_count))
		return fail_within(-ENODEV, "no GPU");
	if (!cu.device_count)
		return fail(ENODEV, "no GPU: the NVIDIA driver shows this process none");
	cu.device_count = MIN(cu.device_count, SHMBUF_CUDA_MAX_DEVICES);
	started = true;
	return 0;
}

int driver_start(void)
{
	if (likely(started))
		return 0;
	pthread_mutex_lock(&start_lock);
	int err = started ? 0 : start();

	pthread_mutex_unlock(&start_lock);
	return err;
}

bool shmbuf_cuda_is_built(void)
{
	return true;
}

bool shmbuf_cuda_is_started(void)
{
	return started;
}
