/* The usual case of a Connection's receive: a small frame that has arrived whole, or soon does. */
#include "python/multiprocessing/multiprocessing.h"

#include "ipc/common/spin.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#define LONGEST_SPIN_NS (64 * NS_PER_US)
#define FULL_SPIN_EVERY 256

/* A shorter spin ends before its first system call does. */
#define SHORTEST_SPIN_NS NS_PER_US

#define NOTICE_FDS 4

static bool is_readable_soon(int fd)
{
	static struct spin_history history;
	struct spin spin = spin_begin(&history, LONGEST_SPIN_NS, FULL_SPIN_EVERY);

	if (spin.length_ns < SHORTEST_SPIN_NS)
		return false;
	while (!poll(&(struct pollfd){ fd, POLLIN }, 1, 0))
		if (!spin_continue(&spin, SPIN_POLLS_PER_CLOCK))
			return false;
	spin_succeeded(&spin);
	return true;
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

/* A sleep in a socket's read would also end, in vain, whenever the peer reads. One in poll won't.
 */
static ssize_t receive_header(int fd, struct frame *frame)
{
	struct iovec header = { &frame->header, sizeof(frame->header) };
	struct msghdr message = { .msg_iov = &header,
				  .msg_iovlen = 1,
				  .msg_control = &frame->rights,
				  .msg_controllen = sizeof(frame->rights) };

	if (!is_readable_soon(fd) && !(fcntl(fd, F_GETFL) & O_NONBLOCK) &&
	    poll(&(struct pollfd){ fd, POLLIN }, 1, -1) < 0)
		return -1;

	ssize_t size = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);

	if (size >= 0 && message.msg_controllen)
		frame->rights_size = frame->rights.record.cmsg_len - CMSG_LEN(0);
	return size;
}

static void read_frame(int fd, bool is_pipe, struct frame *frame, uint32_t most)
{
	frame->body_read = frame->rights_size = 0;
	if (is_pipe)
		is_readable_soon(fd);
	frame->header_read = is_pipe ? read(fd, &frame->header, sizeof(frame->header))
				     : receive_header(fd, frame);
	if (frame->header_read < 0) {
		frame->header_read = -errno;
		return;
	}

	uint32_t size = frame->header_read == sizeof(frame->header) ? ntohl(frame->header) : 0;

	if (size && size <= most)
		frame->body_read = read(fd, frame->body, size);
	frame->body_read = MAX(frame->body_read, 0);
}

static PyObject *receive_frame(PY_UNUSED, PyObject *arguments)
{
	struct frame *frame;
	Py_ssize_t most = LARGEST_INLINE;
	PyObject *result = NULL;
	int fd, is_pipe;

	if (!PyArg_ParseTuple(arguments, "ip|n", &fd, &is_pipe, &most))
		return NULL;
	frame = PyMem_Malloc(sizeof(*frame));
	if (!frame)
		return PyErr_NoMemory();
	do
		PY_UNLOCKED(read_frame(fd, is_pipe, frame, MIN((size_t)most, LARGEST_INLINE)));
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
