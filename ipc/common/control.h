/* The records that cross the socket of a link or a group. None of these calls waits. */
#ifndef IPC_COMMON_CONTROL_H
#define IPC_COMMON_CONTROL_H

#include "shmbuf/memory/segment.h"

/* Covers these records, and a link's memory and tables. */
#define PROTOCOL_VERSION 2

/* `kind`, `version`, HELLO and REFUSED never change, so that a mismatch can be reported. */
enum control_kind {
	CONTROL_HELLO = 1, /* with the link's memfd; `value` says whether a WELCOME is awaited */
	CONTROL_REFUSED,   /* `value` is an errno: EACCES, EPROTO or EUSERS */
	CONTROL_WELCOME,
	CONTROL_SEGMENT,  /* with its fd, before its first use; `value` is its serial */
	CONTROL_FORGET,	  /* the segment whose serial is `value` will not be used again */
	CONTROL_DOORBELL, /* `value` has the enum doorbell_kind that the sender could not ring */
	CONTROL_CLOSED,	  /* stands in for `closed`, from a listener that has had no hello */
	CONTROL_ABORTED,  /* the same for `aborted` */
	CONTROL_DOORBELL_HANDLE, /* with its fd; `value` is its enum doorbell_kind */
};

struct control {
	uint16_t kind;
	uint16_t version;
	uint32_t value;
	struct segment_identity identity;
};

#define FDS_IN_FLIGHT_CAUSE                                                                        \
	"this user has as many descriptors in flight between processes as `ulimit -n` allows; a "  \
	"stopped process may be holding them"

/*
 * `fd` may be -1. Returns 0; or with no error text -EAGAIN if the socket is full, -ETOOMANYREFS at
 * the limit on descriptors in flight, or -EPIPE after a hang-up.
 */
int control_send(int socket, struct control record, int fd);

/*
 * Read the next record, and set `*fd` to an fd_own()ed fd or -1. Returns 0; or with no
 * sentence -EAGAIN, or -EPIPE after the last record. The record stays until it is consumed, so that
 * a shortage of memory or descriptors loses nothing.
 */
int control_peek(int socket, struct control *record, int *fd);
int control_consume(int socket);

#endif
