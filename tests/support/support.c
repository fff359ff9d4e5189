#include "tests/support/support.h"

#include "shmbuf/base/progress.h"

#include <dirent.h>
#include <ftw.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

void test_failed(const char *file, int line, const char *format, ...)
{
	va_list args;

	fprintf(stderr, "%s:%d: ", file, line);
	va_start(args, format);
	vfprintf(stderr, format, args);
	va_end(args);
	fputc('\n', stderr);
	_fail(file, line);
	abort();
}

void check_result(const char *file, int line, const char *call, int got, int want, const char *text)
{
	if (got != want)
		test_failed(file, line, "%s gave %d, not %d: %s", call, got, want,
			    got ? shmbuf_last_error() : "no error");
	if (text && !strstr(shmbuf_last_error(), text))
		test_failed(file, line, "%s: '%s' is not in '%s'", call, text, shmbuf_last_error());
}

uint64_t random_u64(void)
{
	static uint64_t state;

	if (!state) {
		const char *seed = getenv("SHMBUF_TEST_SEED");

		state = seed ? strtoull(seed, NULL, 0) : 1;
		print_message("SHMBUF_TEST_SEED=%llu\n", (unsigned long long)state);
	}
	/* SplitMix64 */
	uint64_t bits = state += 0x9e3779b97f4a7c15;

	bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
	bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
	return bits ^ bits >> 31;
}

uint64_t random_below(uint64_t limit)
{
	return random_u64() % limit;
}

double random_normal(void)
{
	double radius = ldexp((double)(random_u64() >> 11) + 1, -53);
	double turn = ldexp((double)(random_u64() >> 11), -53);

	return sqrt(-2 * log(radius)) * cos(2 * M_PI * turn);
}

pid_t child_start(void (*body)(void *context), void *context)
{
	fflush(NULL);
	pid_t child = fork();

	assert_true(child >= 0);
	if (child)
		return child;
	/* Otherwise cmocka would catch the failure and run the remaining tests in the child. */
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	signal(SIGSEGV, SIG_DFL);
	signal(SIGBUS, SIG_DFL);
	signal(SIGSYS, SIG_DFL);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	body(context);
	_exit(0);
}

void child_join(pid_t child)
{
	int status;

	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

void child_kill(pid_t child)
{
	int status;

	assert_int_equal(kill(child, SIGKILL), 0);
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

struct kept_path {
	struct kept_path *next;
	char text[];
};

static const char *join_path(const char *folder, const char *name)
{
	static struct kept_path *kept;
	size_t size = strlen(folder) + strlen(name) + 2;
	struct kept_path *path = malloc(sizeof(*path) + size);

	if (!path)
		fail_msg("out of memory");
	snprintf(path->text, size, "%s/%s", folder, name);
	path->next = kept;
	kept = path;
	return path->text;
}

static char scratch_folder[] = "/tmp/shmbuf-test-XXXXXX";
static pid_t scratch_owner;

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
	(void)info, (void)type, (void)walk;
	return remove(path);
}

static void remove_scratch(void)
{
	if (getpid() == scratch_owner)
		nftw(scratch_folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_path(const char *name)
{
	if (!scratch_owner) {
		assert_non_null(mkdtemp(scratch_folder));
		scratch_owner = getpid();
		atexit(remove_scratch);
	}
	return join_path(scratch_folder, name);
}

const char *source_path(const char *relative)
{
	const char *root = getenv("SHMBUF_TEST_SOURCE");

	return join_path(root ? root : ".", relative);
}

const char *data_path(const char *relative)
{
	const char *folder = getenv("SHMBUF_TEST_DATA");
	const char *path = join_path(folder ? folder : source_path("../shared/data"), relative);

	if (access(path, R_OK)) {
		print_message("skipped: no reference data at %s\n", path);
		skip();
	}
	return path;
}

int count_open_fds(void)
{
	struct progress_task task = { 0 };

	/* The progress thread's descriptors stay for the life of the process. */
	if (!progress_add(&task, -1))
		progress_remove(&task);

	DIR *folder = opendir("/proc/self/fd");
	int count = 0;

	if (!folder)
		fail_msg("cannot list /proc/self/fd");
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

int count_mappings(const char *text)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char line[4096];
	int count = 0;

	if (!maps)
		fail_msg("cannot read /proc/self/maps");
	while (fgets(line, sizeof(line), maps))
		count += strstr(line, text) != NULL;
	fclose(maps);
	return count;
}
