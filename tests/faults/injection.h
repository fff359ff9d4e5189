/* Makes one of the library's calls to libc, the kernel or another library fail. See meson.build. */
#ifndef TESTS_FAULTS_INJECTION_H
#define TESTS_FAULTS_INJECTION_H

#include <stdatomic.h>
#include <stdbool.h>

extern struct injection {
	_Atomic bool armed;		 /* calls count, and can fail, only while this is set */
	_Atomic long countdown;		 /* the call that takes this to 0 fails */
	_Atomic bool on_progress_thread; /* only its calls count; else only the others' */
	bool lasting; /* so do the later calls that need memory, until `failed` is cleared */
	const char *_Atomic failed; /* the function's name */
} injection;

#endif
