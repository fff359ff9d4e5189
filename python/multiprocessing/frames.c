/* The usual case of a Connection's receive: a small frame that has arrived whole, or soon does. */
#include "python/multiprocessing/multiprocessing.h"

#include "ipc/common/spin.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>

#define LONGEST_SPIN_NS (64 * NS_PER_US)
#define FULL_SPIN_EVERY 256

/* A shorter spin ends before its first system call does. */
#define SHORTEST_SPIN_NS NS_PER_US

#define NOTICE_FDS 4

static void spin_until_readable(int fd)
{
	static struct spin_history history;
	struct spin spin = spin_begin(&history, LONGEST_SPIN_NS, FULL_SPIN_EVERY);

	if (spin.length_ns < SHORTEST_SPIN_NS)
		return;
	while (!poll(&(struct pollfd){ fd, POLLIN }, 1, 0))
		if (!spin_continue(&spin, SPIN_POLLS_PER_CLOCK))
			return;
	spin_succeeded(&spin);
}

struct frame {
	uint32_t header;
	ssize_t header_read, body_read; /* the first may be a negative errno */
	union {
		struct cmsghdr record;
		char bytes[CMSG_SPACE(NOTICE_FDS * sizeof(int))];
	} rights;
	size_t rights_size;
	char body[LARGEST_INLINE];
};

static void read_frame(int fd, struct frame *frame, uint32_t most)
{
	struct iovec header = { &frame->header, sizeof(frame->header) };
	struct msghdr message = { .msg_iov = &header,
				  .msg_iovlen = 1,
				  .msg_control = &frame->rights,
				  .msg_controllen = sizeof(frame->rights) };

	spin_until_readable(fd);
	frame->header_read = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
	frame->body_read = 0;
	if (frame->header_read < 0) {
		frame->header_read = -errno;
		return;
	}
	frame->rights_size =
		message.msg_controllen ? frame->rights.record.cmsg_len - CMSG_LEN(0) : 0;

	uint32_t size = frame->header_read == sizeof(frame->header) ? ntohl(frame->header) : 0;

	if (size && size <= most)
		frame->body_read = recv(fd, frame->body, size, MSG_DONTWAIT);
	frame->body_read = MAX(frame->body_read, 0);
}

static PyObject *receive_frame(PY_UNUSED, PyObject *arguments)
{
	struct frame *frame;
	Py_ssize_t most = LARGEST_INLINE;
	PyObject *result = NULL;
	int fd;

	if (!PyArg_ParseTuple(arguments, "i|n", &fd, &most))
		return NULL;
	frame = PyMem_Malloc(sizeof(*frame));
	if (!frame)
		return PyErr_NoMemory();
	do
		PY_UNLOCKED(read_frame(fd, frame, MIN((size_t)most, LARGEST_INLINE)));
	while (frame->header_read == -EINTR && !PyErr_CheckSignals());
	errno = (int)-frame->header_read;
	if (frame->header_read < 0)
		result = PyErr_Occurred() ? NULL : PyErr_SetFromErrno(PyExc_OSError);
	else if (frame->body_read && frame->body_read == ntohl(frame->header))
		result = PyBytes_FromStringAndSize(frame->body, frame->body_read);
	else
		result = Py_BuildValue("y#y#y#", &frame->header, frame->header_read, frame->body,
				       frame->body_read, CMSG_DATA(&frame->rights.record),
				       (Py_ssize_t)frame->rights_size);
	PyMem_Free(frame);
	return result;
}

int frames_init(PyObject *module)
{
	static PyMethodDef functions[] = {
		{ "receive_frame", receive_frame, METH_VARARGS },
		{ NULL },
	};

	return PyModule_AddFunctions(module, functions);
}
