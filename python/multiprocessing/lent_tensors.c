/*
 * Lends the block of a host Tensor to whoever gets a descriptor of its segment.
 *
 * A loan is a shared lock on one byte of the segment's file, held by an open file description:
 * first the one that travels, and then that of each borrower's mapping. The lender keeps the block
 * until no such lock is left. So a borrower may pass it on, fork or be killed without telling
 * anyone.
 */
#include "python/multiprocessing/multiprocessing.h"
#include "python/native/tensor/methods.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/progress.h"
#include "shmbuf/memory/lender.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>

/* A block's byte lies this far past its start, clear of the segment's own lock. */
#define FIRST_LOCK (INT64_C(1) << 62)

/* The lender looks for ended loans this often, and less often the more there are. */
#define RECLAIM_NS (250 * NS_PER_MS)
#define RECLAIM_NS_PER_BLOCK (100 * NS_PER_US)

struct lent_block {
	uint64_t inode, start, size;
	char *data;
	int fd;			      /* holds no loan; -1 if a borrower has none to spare */
	struct shmbuf_buffer *buffer; /* the lender's reference; NULL in a borrower */
	uint32_t users, stamp;	      /* a borrower's buffers */
	LIST_ENTRY(lent_block) all;
};

LIST_HEAD(block_list, lent_block);

/* Guarded by fork_block(). Borrowed blocks of one segment have one descriptor between them. */
static struct block_list blocks;
static size_t lent_count;
static bool is_lender; /* guarded by the GIL */

ON_FORK_CHILD(forget_blocks)
{
	LIST_INIT(&blocks);
	lent_count = 0;
	is_lender = false;
}

static struct flock lock_of(const struct lent_block *block, short type)
{
	return (struct flock){ .l_type = type,
			       .l_start = FIRST_LOCK + (off_t)block->start,
			       .l_len = 1 };
}

/* gVisor has only flock(), so there one loan keeps all that are lent from its segment. */
static int take_lock(int fd, const struct lent_block *block)
{
	struct flock lock = lock_of(block, F_RDLCK);

	if (!fcntl(fd, F_OFD_SETLK, &lock))
		return 0;
	if (errno == EINVAL && !TEMP_FAILURE_RETRY(flock(fd, LOCK_SH)))
		return 0;
	return fail_errno("cannot lock a tensor's memory for another process");
}

static bool is_on_loan(const struct lent_block *block)
{
	struct flock lock = lock_of(block, F_WRLCK);

	if (!fcntl(block->fd, F_OFD_GETLK, &lock))
		return lock.l_type != F_UNLCK;
	return errno != EINVAL || flock(block->fd, LOCK_EX | LOCK_NB) || flock(block->fd, LOCK_UN);
}

/* ---- The lender ---- */

static struct progress_task upkeep;

static void reclaim(struct lender *Py_UNUSED(lender))
{
	struct block_list ended = LIST_HEAD_INITIALIZER(ended);
	struct lent_block *block, *next;

	fork_block();
	for (block = LIST_FIRST(&blocks); block; block = next) {
		next = LIST_NEXT(block, all);
		if (!block->buffer || is_on_loan(block))
			continue;
		LIST_REMOVE(block, all);
		LIST_INSERT_HEAD(&ended, block, all);
		lent_count--;
	}
	if (lent_count)
		progress_schedule(&upkeep, RECLAIM_NS + (int64_t)lent_count * RECLAIM_NS_PER_BLOCK);
	fork_unblock();
	for (block = LIST_FIRST(&ended); block; block = next) {
		next = LIST_NEXT(block, all);
		shmbuf_buffer_unref(block->buffer);
		free(block);
	}
}

static void run_upkeep(struct progress_task *Py_UNUSED(task))
{
	reclaim(NULL);
}

static uint64_t list_holders(struct lender *Py_UNUSED(lender), const struct shmbuf_pool *pool,
			     FILE *text)
{
	const struct lent_block *block;
	uint64_t bytes = 0;

	fork_block();
	LIST_FOREACH(block, &blocks, all)
		bytes += block->buffer && block->buffer->pool == pool ? block->size : 0;
	fork_unblock();
	if (bytes)
		fprintf(text, ", %s sent by shmbuf.multiprocessing", format_size(bytes).text);
	return 0;
}

static int become_lender(void)
{
	static struct lender lender = { .reclaim = reclaim, .list_holders = list_holders };

	if (is_lender)
		return 0;
	upkeep = (struct progress_task){ run_upkeep };

	int err = progress_add(&upkeep, -1);

	if (!err)
		lender_add(&lender);
	is_lender = !err;
	return err;
}

static struct lent_block *find(uint64_t inode, uint64_t start)
{
	struct lent_block *block;

	LIST_FOREACH(block, &blocks, all)
		if (block->inode == inode && block->start == start)
			break;
	return block;
}

static bool holds(const struct lent_block *block, const struct shmbuf_tensor *tensor)
{
	return (uintptr_t)tensor->data - (uintptr_t)block->data < block->size;
}

/* Describe the block that a tensor lies in, if another process could map it. */
static bool locate(const struct shmbuf_tensor *tensor, struct lent_block *out)
{
	struct shmbuf_buffer *buffer = tensor->buffer;
	const struct lent_block *block;

	if (!buffer || tensor->device != SHMBUF_CPU || is_inherited(buffer->fork_stamp))
		return false;
	if (buffer->segment) {
		const struct segment *segment = buffer->segment;

		*out = (struct lent_block){ segment->identity.id, buffer->data - segment->data,
					    buffer->size,	  buffer->data,
					    segment->fd,	  buffer };
		return out->fd >= 0 && out->start < segment->identity.size && holds(out, tensor);
	}
	fork_block();
	LIST_FOREACH(block, &blocks, all)
		if (!block->buffer && holds(block, tensor))
			break;
	if (block)
		*out = *block;
	fork_unblock();
	return block && out->fd >= 0;
}

/* After the lock has been taken, or reclaim() would end the loan at once. */
static int keep(const struct lent_block *wanted)
{
	struct lent_block *block = malloc(sizeof(*block)), *known;

	if (!block)
		return fail_alloc();

	int err = become_lender();

	fork_block();
	LIST_FOREACH(known, &blocks, all)
		if (known->buffer == wanted->buffer)
			break;
	if (!err && !known) {
		*block = *wanted;
		shmbuf_buffer_ref(block->buffer);
		LIST_INSERT_HEAD(&blocks, block, all);
		block = NULL;
		if (!lent_count++)
			progress_schedule(&upkeep, RECLAIM_NS);
	}
	fork_unblock();
	free(block);
	return err;
}

static PyObject *lend(PY_UNUSED, PyObject *arguments)
{
	PyObject *object, *reopen;
	struct lent_block block;

	if (!PyArg_ParseTuple(arguments, "O!O", py_tensor_type, &object, &reopen) ||
	    tensor_check_raw(tensor_of(object)))
		return NULL;
	if (!locate(tensor_of(object), &block))
		Py_RETURN_NONE;

	/* A send would otherwise hand the block over, and borrowers would write the receiver's. */
	tensor_base(py_as_tensor(object))->sent_as_copy = true;

	PyObject *file = PyObject_CallFunction(reopen, "iKK", block.fd, block.inode, block.start);
	int fd = file ? PyObject_AsFileDescriptor(file) : -1;
	int err = fd < 0 ? PY_RAISED : take_lock(fd, &block);

	if (!err && block.buffer)
		err = keep(&block);
	if (!err)
		return Py_BuildValue("NKKKn", file, block.inode, block.start, block.size,
				     (char *)tensor_of(object)->data - block.data);
	Py_XDECREF(file);
	return py_raise(err);
}

/* ---- A borrower ---- */

static uint64_t lead_of(const struct lent_block *block)
{
	return block->start % HUGE_PAGE;
}

static int borrowed_fd_of(uint64_t inode)
{
	const struct lent_block *block;

	LIST_FOREACH(block, &blocks, all)
		if (!block->buffer && block->inode == inode && block->fd >= 0)
			return block->fd;
	return -1;
}

static void give_back(void *context)
{
	struct lent_block *block = context;

	fork_block();
	bool last = !--block->users;

	if (last && !is_inherited(block->stamp)) {
		LIST_REMOVE(block, all);
		if (borrowed_fd_of(block->inode) != block->fd)
			fd_close(block->fd);
	}
	fork_unblock();
	if (!last)
		return;
	munmap(block->data - lead_of(block), lead_of(block) + block->size);
	free(block);
}

static int reopen_segment(int fd)
{
	int own = OWNED_FD(open(fd_path(fd).text, O_RDWR | O_CLOEXEC));

	return own < 0 ? fail_errno("cannot reopen a tensor's memory through /proc") : own;
}

/* The mapping has a description of its own, so that it keeps no other block of the sender's. */
static int map_block(int fd, struct lent_block *block)
{
	uint64_t lead = lead_of(block);
	int own = reopen_segment(fd);
	int err = own < 0 ? own : take_lock(own, block);
	void *data;

	if (!err)
		err = memfd_map_range(own, block->start - lead, lead + block->size, &data,
				      &(uint64_t){ 0 });
	fd_close(own);
	if (err)
		return err;
	block->data = (char *)data + lead;
	block->stamp = fork_stamp();
	block->fd = borrowed_fd_of(block->inode);
	if (block->fd < 0 && !fds_are_scarce(own))
		block->fd = MAX(reopen_segment(fd), -1);
	LIST_INSERT_HEAD(&blocks, block, all);
	return 0;
}

/* Within fork_block(). A block that this process has already keeps its address. */
static int attach(int fd, const struct lent_block *wanted, struct shmbuf_buffer **out)
{
	struct lent_block *block = find(wanted->inode, wanted->start);

	if (block && block->buffer) {
		*out = shmbuf_buffer_ref(block->buffer);
		return 0;
	}
	if (!block) {
		block = malloc(sizeof(*block));
		if (!block)
			return fail_alloc();
		*block = *wanted;

		int err = map_block(fd, block);

		if (err) {
			free(block);
			return err;
		}
	}
	block->users++;

	int err = shmbuf_buffer_wrap(block->data, block->size, SHMBUF_CPU, give_back, block, out);

	if (err)
		give_back(block);
	return err;
}

static PyObject *borrow(PY_UNUSED, PyObject *arguments)
{
	struct lent_block wanted = { 0 };
	struct shmbuf_tensor tensor;
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	PyObject *name, *shape, *strides;
	int64_t sizes[SHMBUF_MAX_RANK], offset;
	int fd, rank, readonly;

	if (!PyArg_ParseTuple(arguments, "iKKKLOOOp", &fd, &wanted.inode, &wanted.start,
			      &wanted.size, &offset, &name, &shape, &strides, &readonly) ||
	    py_to_dtype(name, &dtype) || py_to_shape(shape, &rank, sizes) ||
	    py_check(tensor_describe(&tensor, dtype, rank, sizes)) ||
	    py_to_shape(strides, &rank, tensor.strides))
		return NULL;
	fork_block();
	int err = attach(fd, &wanted, &tensor.buffer);

	fork_unblock();
	if (err)
		return py_raise(err);
	tensor.data = tensor.buffer->data + offset;
	tensor.flags = readonly ? SHMBUF_READ_ONLY : 0;

	PyObject *result = py_tensor_new(&tensor);

	if (result)
		py_as_tensor(result)->sent_as_copy = true;
	return result;
}

int lent_tensors_init(PyObject *module)
{
	static PyMethodDef functions[] = {
		{ "lend", lend, METH_VARARGS },
		{ "borrow", borrow, METH_VARARGS },
		{ NULL },
	};

	return PyModule_AddFunctions(module, functions);
}
