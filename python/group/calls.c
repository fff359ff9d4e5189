/* The arguments of each method of shmbuf.Group, and the library's call that it makes. */
#include "codecs/accumulate/sum.h"
#include "python/group/group.h"
#include "python/native/tensor/methods.h"
#include "python/native/tree.h"

typedef int describe_fn(struct py_call *call, PyObject *object, struct shmbuf_tensor *out);

/* Loaded when the program has imported PyTorch. */
static struct {
	PyObject *tensor_type, *is_grad_enabled, *requires_grad;
} torch;

/* Returns whether PyTorch is there, or PY_RAISED. */
static int find_torch(void)
{
	static PyObject *name;

	if (likely(torch.requires_grad))
		return true;
	name = name ? name : PyUnicode_InternFromString("torch");

	PyObject *module = name ? PyDict_GetItemWithError(PyImport_GetModuleDict(), name) : NULL;

	if (!module || module == Py_None)
		return PyErr_Occurred() ? PY_RAISED : false;
	torch.tensor_type = PyObject_GetAttrString(module, "Tensor");
	torch.is_grad_enabled =
		torch.tensor_type ? PyObject_GetAttrString(module, "is_grad_enabled") : NULL;
	torch.requires_grad =
		torch.is_grad_enabled ? PyUnicode_InternFromString("requires_grad") : NULL;
	/* Another thread may still be importing it. */
	PyErr_Clear();
	return torch.requires_grad != NULL;
}

/* Takes the reference. Returns 1 or 0, or -1 with an exception. */
static int is_true(PyObject *answer)
{
	int truth = answer ? PyObject_IsTrue(answer) : -1;

	Py_XDECREF(answer);
	return truth;
}

/* Autograd would take the call for the identity, and so give a wrong gradient. */
static int check_autograd(PyObject *object)
{
	int tracked = find_torch();

	if (tracked > 0)
		tracked = PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor_type);
	if (tracked > 0)
		tracked = is_true(PyObject_GetAttr(object, torch.requires_grad));
	if (tracked > 0)
		tracked = is_true(PyObject_CallNoArgs(torch.is_grad_enabled));
	if (tracked <= 0)
		return tracked ? PY_RAISED : 0;
	return py_fail(PyExc_RuntimeError,
		       "the tensor requires grad, but autograd cannot follow a Group's calls. Pass "
		       "tensor.detach() or use torch.no_grad(); for gradients, use "
		       "torch.distributed.nn on the \"shmbuf\" backend");
}

static int use_input(struct py_call *call, PyObject *object, struct shmbuf_tensor *out)
{
	return check_autograd(object) ? PY_RAISED : py_input(call, object, out);
}

static int use_output(struct py_call *call, PyObject *object, struct shmbuf_tensor *out)
{
	return check_autograd(object) ? PY_RAISED : py_output(call, object, out);
}

/* The method returns `object`, or with NULL a tensor that the library makes. */
static int use_result(struct group_call *this, PyObject *object)
{
	this->result = object;
	this->makes_out = !object;
	return object ? use_output(&this->call, object, &this->out)
		      : py_output(&this->call, NULL, &this->out);
}

static int parse_rank(struct group_call *this, PyObject *object, const char *what, int absent)
{
	int64_t value = absent;
	int err = py_to_int(object, what, 0, this->self->size - 1, &value);

	this->rank = (int)value;
	return err;
}

static bool is_root(const struct group_call *this)
{
	return this->rank == this->self->rank;
}

/* Call it last, when the operands have decided the stream. */
static int parse_reduction(struct group_call *this, const struct group_arguments *arg)
{
	static const int ops[] = { SHMBUF_SUM,	      SHMBUF_MEAN,	 SHMBUF_PRODUCT,
				   SHMBUF_MINIMUM,    SHMBUF_MAXIMUM,	 SHMBUF_BITWISE_AND,
				   SHMBUF_BITWISE_OR, SHMBUF_BITWISE_XOR };
	struct shmbuf_reduce_options *options = &this->options;
	bool wrap = false;
	int op = 0;

	*options = (struct shmbuf_reduce_options){ .has_scale = arg->scale,
						   .residual =
							   arg->residual ? &this->residual : NULL };
	if (py_to_choice(arg->op, "op",
			 PY_CHOICES("sum", "mean", "prod", "min", "max", "and", "or", "xor"),
			 &op) ||
	    py_to_double(arg->scale, &options->scale) || py_to_bool(arg->wrap, &wrap) ||
	    py_to_text(arg->codec, "codec", &options->codec) ||
	    py_to_text(arg->key, "key", &options->key) ||
	    (arg->residual && use_output(&this->call, arg->residual, &this->residual)))
		return PY_RAISED;
	options->op = ops[op];
	options->wrap = wrap;
	options->stream = this->call.stream;
	return 0;
}

/* ---- Trees ---- */

/* A number cannot be changed in place, so it would come back as it was. */
static int refuse_numbers(PyObject *tree, int depth)
{
	if (PyLong_Check(tree) || PyFloat_CheckExact(tree) || PyComplex_CheckExact(tree))
		return py_fail(PyExc_TypeError,
			       "a list or tree holds the number %R, which cannot be reduced in "
			       "place; make it an array",
			       tree);

	int is_tree = depth > TREE_MAX_DEPTH ? 0 : py_is_tree(tree);

	if (is_tree <= 0)
		return is_tree ? PY_RAISED : 0;

	PyObject *values = PyList_Check(tree) || PyTuple_Check(tree) ? PySequence_List(tree)
								     : PyMapping_Values(tree);
	int err = values ? 0 : PY_RAISED;

	for (Py_ssize_t i = 0; !err && i < Py_SIZE(values); i++)
		err = refuse_numbers(PyList_GetItem(values, i), depth + 1);
	Py_XDECREF(values);
	return err;
}

static int use_tree(struct group_call *this, PyObject *tree, bool writes)
{
	struct py_outgoing *outgoing = py_scratch(&this->call, sizeof(*outgoing));
	PyObject *leaves = tree, *structure = NULL, *leaf;
	struct py_call *call = &this->call;

	if (!outgoing)
		return PY_RAISED;
	this->message = &outgoing->message;
	if (!py_is_message(tree)) {
		if (tree_flatten(tree, &leaves, &structure))
			return PY_RAISED;

		int err = py_hold(call, leaves);

		if ((structure && py_hold(call, structure)) || err)
			return PY_RAISED;
		for (Py_ssize_t at = 0; PyDict_Next(leaves, &at, NULL, &leaf);)
			if (check_autograd(leaf))
				return PY_RAISED;
	}
	if (writes ? py_output_message(call, leaves, outgoing)
		   : py_input_message(call, leaves, NULL, outgoing))
		return PY_RAISED;
	if (structure)
		this->message->structure = PyBytes_AsString(structure);
	return 0;
}

/* ---- Parts ---- */

static bool is_list(PyObject *object)
{
	return PyList_Check(object) || PyTuple_Check(object);
}

/* Its items, one for each rank, as a tuple that the call holds. */
static PyObject *items_for_ranks(struct group_call *this, PyObject *sequence, const char *what)
{
	PyObject *items = PySequence_Tuple(sequence);

	if (py_hold(&this->call, items))
		return NULL;
	if (Py_SIZE(items) == this->self->size)
		return items;
	return PyErr_Format(PyExc_ValueError, "%s has %zd items, but the group has %d ranks", what,
			    Py_SIZE(items), this->self->size);
}

/* The length of each rank's part of a first axis of `rows`. With -1, any total will do. */
static int parse_splits(struct group_call *this, PyObject *splits, int64_t *rows, int64_t *lengths)
{
	PyObject *items = splits ? items_for_ranks(this, splits, "the list of splits") : NULL;
	int size = this->self->size;
	int64_t total = 0;

	if (splits && !items)
		return PY_RAISED;
	for (int rank = 0; rank < size; rank++) {
		lengths[rank] = *rows / size;
		if (items && py_to_int(PyTuple_GetItem(items, rank), "each split", 0,
				       INT64_MAX / SHMBUF_MAX_GROUP_SIZE, &lengths[rank]))
			return PY_RAISED;
		total += lengths[rank];
	}
	if (*rows >= 0 && total != *rows)
		return py_fail(
			PyExc_ValueError,
			splits ? "the first axis has length %lld, but the %d splits add up "
				 "to %lld"
			       : "the first axis has length %lld, which %d ranks cannot share "
				 "equally",
			(long long)*rows, size, (long long)total);
	*rows = total;
	return 0;
}

static int check_cuttable(const struct shmbuf_tensor *whole)
{
	if (whole->codec != SHMBUF_RAW)
		return py_fail(PyExc_ValueError, "a group takes raw tensors, but this is encoded");
	return whole->rank
		       ? 0
		       : py_fail(PyExc_ValueError, "an array with no axis has no parts for ranks");
}

/* Views of `whole`, which hold no references. */
static int cut(struct group_call *this, const struct shmbuf_tensor *whole, PyObject *splits,
	       struct shmbuf_tensor **out)
{
	int64_t lengths[SHMBUF_MAX_GROUP_SIZE], rows = whole->shape[0], first = 0;

	if (check_cuttable(whole) || parse_splits(this, splits, &rows, lengths))
		return PY_RAISED;
	*out = py_scratch(&this->call, this->self->size * sizeof(**out));
	if (!*out)
		return PY_RAISED;
	for (int rank = 0; rank < this->self->size; first += lengths[rank++]) {
		struct shmbuf_tensor *part = &(*out)[rank];

		copy_tensor_fields(part, whole);
		part->shape[0] = lengths[rank];
		if (shmbuf_tensor_count(part))
			part->data = (char *)whole->data +
				     first * whole->strides[0] *
					     (int64_t)shmbuf_dtype_size(whole->dtype);
	}
	return 0;
}

/* A list of arrays, or one array, which `whole` then describes. */
static int use_parts(struct group_call *this, PyObject *object, PyObject *splits,
		     describe_fn *describe, struct shmbuf_tensor *whole, struct shmbuf_tensor **out)
{
	if (!is_list(object))
		return describe(&this->call, object, whole) ? PY_RAISED
							    : cut(this, whole, splits, out);
	if (splits)
		return py_fail(PyExc_ValueError, "splits are for one array, and not for a list");

	PyObject *items = items_for_ranks(this, object, "the list of parts");

	*out = items ? py_scratch(&this->call, this->self->size * sizeof(**out)) : NULL;
	if (!*out)
		return PY_RAISED;
	for (int rank = 0; rank < this->self->size; rank++)
		if (describe(&this->call, PyTuple_GetItem(items, rank), &(*out)[rank]))
			return PY_RAISED;
	return 0;
}

static int use_input_parts(struct group_call *this, const struct group_arguments *arg)
{
	return use_parts(this, arg->parts, arg->splits, use_input, &this->tensor, &this->parts);
}

static int use_output_parts(struct group_call *this, PyObject *out, PyObject *splits)
{
	this->result = out;
	if (use_parts(this, out, splits, use_output, &this->out, &this->outs))
		return PY_RAISED;
	/* The library sees only the parts, which may be one and the same. */
	return is_list(out) || shmbuf_tensor_is_contiguous(&this->out)
		       ? 0
		       : py_check(tensor_check_distinct(&this->out));
}

/* A new result on the input's device, of `rows` rows with the axes of the input from `axis` on. */
static int make_parts(struct group_call *this, int64_t rows, int axis, PyObject *splits)
{
	const struct shmbuf_tensor *like = &this->tensor;
	int64_t shape[SHMBUF_MAX_RANK + 1] = { rows };

	memcpy(shape + 1, like->shape + axis, (like->rank - axis) * sizeof(*shape));
	if (py_check(sum_allocate_out(&this->out, like->dtype, 1 + like->rank - axis, shape, NULL,
				      like->device)))
		return PY_RAISED;
	this->result = NULL;
	this->makes_out = true;
	return cut(this, &this->out, splits, &this->outs);
}

/* ---- The methods ---- */

static int run_all_reduce(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return this->message
		       ? shmbuf_group_all_reduce_message(group, this->message, &this->options,
							 this->timeout)
		       : shmbuf_group_all_reduce(group, &this->out, &this->options, this->timeout);
}

int parse_all_reduce(struct group_call *this, const struct group_arguments *arg)
{
	int is_tree = py_is_tree(arg->tensor);

	this->run = run_all_reduce;
	this->result = arg->tensor;
	if (is_tree < 0 ||
	    (is_tree ? use_tree(this, arg->tensor, true) || refuse_numbers(arg->tensor, 0)
		     : use_result(this, arg->tensor)))
		return PY_RAISED;
	return parse_reduction(this, arg);
}

static int run_reduce(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return shmbuf_group_reduce(group, &this->out, &this->tensor, this->rank, &this->options,
				   this->timeout);
}

int parse_reduce(struct group_call *this, const struct group_arguments *arg)
{
	this->run = run_reduce;
	if (parse_rank(this, arg->root, "root", 0) ||
	    (is_root(this) && use_result(this, arg->out ? arg->out : arg->tensor)) ||
	    use_input(&this->call, arg->tensor, &this->tensor))
		return PY_RAISED;
	return parse_reduction(this, arg);
}

static int run_broadcast(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return this->message ? shmbuf_group_broadcast_message(group, this->message, this->rank,
							      this->call.stream, this->timeout)
			     : shmbuf_group_broadcast(group, &this->tensor, this->rank,
						      this->call.stream, this->timeout);
}

int parse_broadcast(struct group_call *this, const struct group_arguments *arg)
{
	int is_tree = py_is_tree(arg->tensor);

	this->run = run_broadcast;
	this->result = arg->tensor;
	if (is_tree < 0 || parse_rank(this, arg->root, "root", 0))
		return PY_RAISED;
	if (is_tree)
		return use_tree(this, arg->tensor, !is_root(this));
	return (is_root(this) ? use_input : use_output)(&this->call, arg->tensor, &this->tensor);
}

static int run_all_gather(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return this->outs ? shmbuf_group_all_gather_parts(group, this->outs, &this->tensor,
							  this->call.stream, this->timeout)
			  : shmbuf_group_all_gather(group, &this->out, &this->tensor,
						    this->call.stream, this->timeout);
}

int parse_all_gather(struct group_call *this, const struct group_arguments *arg)
{
	this->run = run_all_gather;
	if (use_input(&this->call, arg->tensor, &this->tensor))
		return PY_RAISED;
	return arg->out && is_list(arg->out) ? use_output_parts(this, arg->out, NULL)
					     : use_result(this, arg->out);
}

static int run_gather(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return shmbuf_group_gather(group, this->outs, &this->tensor, this->rank, this->call.stream,
				   this->timeout);
}

int parse_gather(struct group_call *this, const struct group_arguments *arg)
{
	this->run = run_gather;
	if (parse_rank(this, arg->root, "root", 0) ||
	    use_input(&this->call, arg->tensor, &this->tensor))
		return PY_RAISED;
	if (!is_root(this))
		return 0;
	return arg->out ? use_output_parts(this, arg->out, NULL)
			: make_parts(this, this->self->size, 0, NULL);
}

static int run_scatter(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return shmbuf_group_scatter(group, &this->out, this->parts, this->rank, this->call.stream,
				    this->timeout);
}

int parse_scatter(struct group_call *this, const struct group_arguments *arg)
{
	this->run = run_scatter;
	if (parse_rank(this, arg->root, "root", 0) || use_result(this, arg->out))
		return PY_RAISED;
	return is_root(this) ? use_input_parts(this, arg) : 0;
}

static int run_reduce_scatter(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return shmbuf_group_reduce_scatter(group, &this->out, this->parts, &this->options,
					   this->timeout);
}

int parse_reduce_scatter(struct group_call *this, const struct group_arguments *arg)
{
	this->run = run_reduce_scatter;
	if (use_result(this, arg->out) || use_input_parts(this, arg))
		return PY_RAISED;
	return parse_reduction(this, arg);
}

static int run_all_to_all(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return shmbuf_group_all_to_all(group, this->outs, this->parts, this->call.stream,
				       this->timeout);
}

int parse_all_to_all(struct group_call *this, const struct group_arguments *arg)
{
	int64_t lengths[SHMBUF_MAX_GROUP_SIZE], rows = -1;
	size_t size = this->self->size;

	this->run = run_all_to_all;
	if (use_input_parts(this, arg))
		return PY_RAISED;
	if (arg->out)
		return use_output_parts(this, arg->out, arg->out_splits);
	if (!is_list(arg->parts)) {
		PyObject *splits = arg->out_splits ? arg->out_splits : arg->splits;

		if (splits && parse_splits(this, splits, &rows, lengths))
			return PY_RAISED;
		return make_parts(this, splits ? rows : this->tensor.shape[0], 1, splits);
	}
	if (arg->out_splits)
		return py_fail(PyExc_ValueError, "with a list of parts, out_splits needs an `out`");
	this->outs = py_scratch(&this->call, size * sizeof(*this->outs));
	if (!this->outs)
		return PY_RAISED;
	memset(this->outs, 0, size * sizeof(*this->outs));
	this->makes_outs = true;
	return 0;
}

static int run_barrier(struct shmbuf_group *group, void *context)
{
	return shmbuf_group_barrier(group, ((struct group_call *)context)->timeout);
}

int parse_barrier(struct group_call *this, const struct group_arguments *arg)
{
	(void)arg;
	this->run = run_barrier;
	return 0;
}

static int run_send(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return shmbuf_group_send(group, &this->tensor, this->rank, this->tag, this->call.stream,
				 this->timeout);
}

int parse_send(struct group_call *this, const struct group_arguments *arg)
{
	this->run = run_send;
	if (parse_rank(this, arg->dst, "dst", 0) ||
	    py_to_int(arg->tag, "tag", INT64_MIN, INT64_MAX, &this->tag))
		return PY_RAISED;
	return use_input(&this->call, arg->tensor, &this->tensor);
}

static int run_recv(struct shmbuf_group *group, void *context)
{
	struct group_call *this = context;

	return shmbuf_group_recv(group, &this->out, this->rank, this->tag, this->call.stream,
				 this->timeout);
}

int parse_recv(struct group_call *this, const struct group_arguments *arg)
{
	this->run = run_recv;
	this->receives = true;
	if (parse_rank(this, arg->src, "src", SHMBUF_ANY_RANK) ||
	    py_to_int(arg->tag, "tag", INT64_MIN, INT64_MAX, &this->tag))
		return PY_RAISED;
	return use_output(&this->call, arg->out, &this->out);
}
