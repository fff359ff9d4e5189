/* The tests of the machine that `boot` makes: two nodes, with one CPU each. */
#ifndef TESTS_GUEST_H
#define TESTS_GUEST_H

void write_text(const char *path, const char *text);

/* Each returns the number of failures. */
int run_numa_tests(void);
int run_limit_tests(void);

#endif
