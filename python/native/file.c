/* Files, streams and the named store. */
#include "python/native/native.h"

#include "codecs/files/load.h"
#include "codecs/files/writer.h"

#include <shmbuf/store.h>

#include <stdlib.h>
#include <unistd.h>

static bool is_path(PyObject *object)
{
	return PyUnicode_Check(object) || PyBytes_Check(object) ||
	       PyObject_HasAttrString(object, "__fspath__");
}

static int input_path(struct py_call *call, PyObject *object, const char **out)
{
	PyObject *bytes = NULL;

	if (!PyUnicode_FSConverter(object, &bytes) || py_hold(call, bytes))
		return PY_RAISED;
	*out = PyBytes_AsString(bytes);
	return 0;
}

static int input_end(struct py_call *call, PyObject *object, struct shmbuf_file_end *out)
{
	int64_t fd = -1;

	*out = (struct shmbuf_file_end){ NULL, -1 };
	if (is_path(object))
		return input_path(call, object, &out->path);

	PyObject *number = py_support("descriptor", "(O)", object);

	if (py_hold(call, number) || py_to_int(number, "a descriptor", 0, INT_MAX, &fd))
		return PY_RAISED;
	out->fd = fd;
	return 0;
}

/* A buffered file remembers its descriptor's position, which the library has moved. */
static int refresh_position(PyObject *object, struct shmbuf_file_end end)
{
	return end.path ? 0 : py_discard(py_support("refresh_position", "(O)", object));
}

struct source {
	struct shmbuf_file_end end;
	struct shmbuf_reader *reader;
	PyObject *buffered;   /* the io.BufferedReader of a pipe or socket, or NULL */
	PyObject *read_ahead; /* the bytes in its buffer */
};

static PyObject *read_nothing(PY_UNUSED, PyObject *Py_UNUSED(buffer))
{
	Py_RETURN_NONE;
}

/* With an empty buffer, peek() would wait for more. So meanwhile, the raw file has none to give. */
static PyObject *peek_buffer(struct py_call *call, PyObject *buffered)
{
	static PyMethodDef method = { "readinto", read_nothing, METH_O };
	PyObject *raw = PyObject_GetAttrString(buffered, "raw");

	if (py_hold(call, raw))
		return NULL;

	PyObject *stand_in = PyCFunction_New(&method, NULL);

	if (py_hold(call, stand_in) || PyObject_SetAttrString(raw, "readinto", stand_in))
		return NULL;

	PyObject *bytes = PyObject_CallMethod(buffered, "peek", NULL), *type, *value, *traceback;

	PyErr_Fetch(&type, &value, &traceback);
	PyObject_DelAttrString(raw, "readinto");
	PyErr_Restore(type, value, traceback);
	return py_hold(call, bytes) ? NULL : bytes;
}

/* What a pipe's or socket's buffer has read ahead is the start of the next message. */
static int input_source(struct py_call *call, PyObject *object, struct source *out)
{
	if (input_end(call, object, &out->end))
		return PY_RAISED;
	if (out->end.path || lseek(out->end.fd, 0, SEEK_CUR) >= 0)
		return 0;
	if (PyObject_HasAttrString(object, "encoding"))
		return py_fail(PyExc_TypeError, "a text stream may have decoded the first bytes "
						"already; pass its .buffer");
	if (!PyObject_HasAttrString(object, "peek"))
		return 0;
	out->buffered = object;
	out->read_ahead = peek_buffer(call, object);
	return out->read_ahead ? 0 : PY_RAISED;
}

static int open_source(struct source *source, double timeout)
{
	int err;

	PY_UNLOCKED(err = shmbuf_reader_open(source->end, timeout, &source->reader));
	if (!err && source->buffered) {
		source->reader->input.next = PyBytes_AsString(source->read_ahead);
		source->reader->input.available = PyBytes_Size(source->read_ahead);
	}
	return err;
}

/* Leave the file object after the bytes that were read. Returns `err`, unless that fails. */
static int close_source(struct source *source, PyObject *object, int err)
{
	Py_ssize_t used = source->reader ? source->reader->input.position : 0;

	shmbuf_reader_close(source->reader);
	if (!source->buffered || PyErr_Occurred())
		return err ? err : refresh_position(object, source->end);
	used = MIN(used, PyBytes_Size(source->read_ahead));
	return py_discard(PyObject_CallMethod(source->buffered, "read", "n", used)) ? PY_RAISED
										    : err;
}

/* An open x.npy must not get a frame. A name with .bin says too little to rule one out. */
static int input_target(struct py_call *call, PyObject *object, struct shmbuf_file_end *out,
			struct shmbuf_save_options *options)
{
	enum shmbuf_format format;
	const char *name;

	if (input_end(call, object, out))
		return PY_RAISED;
	if (out->path || options->format)
		return 0;

	PyObject *path = py_support("file_name", "(O)", object);

	if (py_hold(call, path) || input_path(call, path, &name))
		return PY_RAISED;
	if (!shmbuf_format_of_path(name, &format) && format != SHMBUF_FORMAT_ND4J)
		options->format = format;
	return 0;
}

/* To a writer, EPIPE is a broken pipe, not the end of a stream. */
static int end_writing(int err, PyObject *target, struct shmbuf_file_end end)
{
	if (err == -EPIPE)
		py_raise_os_error(err);
	return err ? err : refresh_position(target, end);
}

static int parse_saving(PyObject *codec, PyObject *dtype, PyObject *format,
			struct shmbuf_save_options *out)
{
	const char *format_name = NULL;

	if (py_to_text(codec, "codec", &out->codec) || py_to_dtype(dtype, &out->dtype) ||
	    py_to_text(format, "format", &format_name))
		return PY_RAISED;
	return format_name ? py_check(shmbuf_format_parse(format_name, &out->format)) : 0;
}

/* A message's own meta is left out like its name, but an argument must not go unheeded. */
static int check_holds_meta(struct shmbuf_file_end to, enum shmbuf_format format)
{
	if (!format && to.path)
		shmbuf_format_of_path(to.path, &format); /* the writer reports a failure */
	if (format != SHMBUF_FORMAT_NPY && format != SHMBUF_FORMAT_ND4J)
		return 0;
	return py_fail(PyExc_ValueError,
		       "the %s format holds no meta; leave it out, or use .safetensors or .shmbuf",
		       shmbuf_format_name(format));
}

/* A list of names that ends with NULL, from any iterable of them or from one. */
static int input_names(struct py_call *call, PyObject *object, const char *const **out)
{
	if (!object)
		return 0;

	PyObject *list =
		PyUnicode_Check(object) ? Py_BuildValue("[O]", object) : PySequence_List(object);

	if (py_hold(call, list))
		return PY_RAISED;

	Py_ssize_t count = PyList_Size(list);
	const char **names = py_scratch(call, (count + 1) * sizeof(*names));

	if (!names)
		return PY_RAISED;
	for (Py_ssize_t i = 0; i < count; i++)
		if (py_input_name(call, PyList_GetItem(list, i), &names[i]))
			return PY_RAISED;
	names[count] = NULL;
	*out = names;
	return 0;
}

static int input_base(struct py_call *call, PyObject *object, const struct shmbuf_message **out)
{
	if (!object)
		return 0;

	struct py_outgoing *base = py_scratch(call, sizeof(*base));

	if (!base || py_input_message(call, object, NULL, base))
		return PY_RAISED;
	*out = &base->message;
	return 0;
}

/* A name that the input lacks is a KeyError. */
static int check_names_found(int err)
{
	return err == -ENOKEY ? py_check_as(err, ENOKEY, PyExc_KeyError) : err;
}

static int parse_shard_size(PyObject *object, struct shmbuf_save_options *out)
{
	int64_t size = 0;
	int err = py_to_int(object, "shard_size", 1, INT64_MAX, &size);

	out->shard_size = size;
	return err;
}

static PyObject *save(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("save", 2, 3, file, tensors, codec, base, meta, dtype, format, shard_size,
		     stream, timeout);
	struct shmbuf_save_options options = { 0 };
	double timeout = SHMBUF_FOREVER;
	struct py_outgoing outgoing;
	struct shmbuf_file_end to;
	struct py_call call;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    parse_saving(arg.codec, arg.dtype, arg.format, &options) ||
	    parse_shard_size(arg.shard_size, &options) || py_to_timeout(arg.timeout, &timeout))
		return NULL;
	if (py_begin(&call, arg.stream) || input_target(&call, arg.file, &to, &options) ||
	    py_input_message(&call, arg.tensors, arg.meta, &outgoing) ||
	    input_base(&call, arg.base, &options.base))
		return py_abort(&call);
	if (arg.meta && outgoing.message.meta_size && check_holds_meta(to, options.format))
		return py_abort(&call);
	options.stream = call.stream;
	PY_UNLOCKED(err = save_to(to, &outgoing.message, &options, timeout));
	return py_finish(&call, end_writing(err, arg.file, to), Py_None, NULL);
}

static int parse_loading(PyObject *dtype, PyObject *decode, PyObject *device, PyObject *pool,
			 struct shmbuf_load_options *out)
{
	int number = SHMBUF_CPU;
	bool decoded = true;

	if (py_to_dtype(dtype, &out->dtype) || py_to_bool(decode, &decoded) ||
	    py_to_device(device, &number))
		return PY_RAISED;
	out->encoded = !decoded;
	/* On the host, the memory is of no pool unless one is named. */
	return number == SHMBUF_CPU && !pool ? 0 : py_to_pool(pool, device, &out->pool);
}

static PyObject *load(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("load", 1, 1, file, names, base, mmap, timeout, dtype, decode, device, pool);
	struct shmbuf_load_options options = { 0 };
	struct shmbuf_message message = { 0 };
	double timeout = SHMBUF_FOREVER;
	struct source source = { 0 };
	struct py_call call;
	bool map = false;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    parse_loading(arg.dtype, arg.decode, arg.device, arg.pool, &options) ||
	    py_to_bool(arg.mmap, &map) || py_to_timeout(arg.timeout, &timeout))
		return NULL;
	options.mapping = map ? SHMBUF_MAP_ALWAYS : SHMBUF_MAP_NEVER;
	if (py_begin(&call, NULL) || input_names(&call, arg.names, &options.names) ||
	    input_base(&call, arg.base, &options.base) || input_source(&call, arg.file, &source))
		return py_abort(&call);

	int err = open_source(&source, timeout);

	if (!err) {
		/* An array has strides, so it can lie as numpy.load() would leave it. */
		source.reader->keep_order = !options.dtype && !options.pool;
		PY_UNLOCKED(err = load_message(source.reader, &options,
					       source.end.path ? LOAD_FILE : LOAD_NEXT, &message));
	}
	err = close_source(&source, arg.file, err);
	if (err)
		shmbuf_message_release(&message);
	return py_finish_message(&call, check_names_found(err), &message);
}

static PyObject *convert(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("convert", 2, 3, source, target, codec, names, base, dtype, format, shard_size,
		     timeout);
	struct shmbuf_save_options options = { 0 };
	struct shmbuf_convert_stats stats = { 0 };
	double timeout = SHMBUF_FOREVER;
	struct source source = { 0 };
	struct shmbuf_file_end to;
	const char *const *names = NULL;
	struct py_call call;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    parse_saving(arg.codec, arg.dtype, arg.format, &options) ||
	    parse_shard_size(arg.shard_size, &options) || py_to_timeout(arg.timeout, &timeout))
		return NULL;
	if (py_begin(&call, NULL) || input_names(&call, arg.names, &names) ||
	    input_base(&call, arg.base, &options.base) ||
	    input_source(&call, arg.source, &source) ||
	    input_target(&call, arg.target, &to, &options))
		return py_abort(&call);

	int err = open_source(&source, timeout);

	if (!err)
		err = shmbuf_reader_select(source.reader, names);
	if (!err)
		PY_UNLOCKED(
			err = shmbuf_reader_convert(source.reader, to, &options, timeout, &stats));
	err = close_source(&source, arg.source, end_writing(err, arg.target, to));
	if (py_end(&call, check_names_found(err)))
		return NULL;
	return py_record("ConvertStats", "(kkkk)", stats.messages, stats.tensors, stats.bytes_read,
			 stats.bytes_written);
}

static PyObject *stored_tensors(const struct shmbuf_file_info *info)
{
	PyObject *pairs = PyList_New(0);

	for (size_t i = 0; pairs && i < info->table.count; i++) {
		const struct shmbuf_entry *entry = &info->table.entries[i];
		const struct shmbuf_stored *stored = &info->stored[i];
		PyObject *record = py_record(
			"StoredTensor", "(NNsNkkN)", py_from_dtype(entry->tensor.dtype),
			py_from_shape(entry->tensor.rank, entry->tensor.shape), stored->codec,
			PyBool_FromLong(stored->lossy), stored->size, stored->stored_size,
			stored->tied_to ? py_from_text(stored->tied_to) : Py_NewRef(Py_None));

		py_append(&pairs,
			  record ? Py_BuildValue("NN", py_from_text(entry->name), record) : NULL);
	}
	return pairs ? PyObject_CallFunction((PyObject *)&PyDict_Type, "N", pairs) : NULL;
}

static PyObject *describe(PY_UNUSED, PyObject *object)
{
	struct shmbuf_file_info info = { 0 };
	const char *path = NULL;
	struct py_call call;
	int err;

	if (py_begin(&call, NULL) || input_path(&call, object, &path))
		return py_abort(&call);
	PY_UNLOCKED(err = shmbuf_file_describe(path, &info));
	if (py_end(&call, err))
		return NULL;

	PyObject *tensors = stored_tensors(&info);
	PyObject *result = tensors ? py_record("FileInfo", "(skNN)",
					       shmbuf_format_name(info.format), info.file_size,
					       PyBytes_FromStringAndSize(info.table.meta,
									 info.table.meta_size),
					       tensors)
				   : NULL;

	shmbuf_file_info_release(&info);
	return result;
}

static PyObject *put(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("put", 2, 3, name, tensors, codec, base, meta, dtype, node, stream);
	struct shmbuf_put_options options = { 0 };
	struct py_outgoing outgoing;
	const char *name = NULL;
	struct py_call call;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    parse_saving(arg.codec, arg.dtype, NULL, &options.save) ||
	    py_to_placement(arg.node, &options.placement, &options.near))
		return NULL;
	if (py_begin(&call, arg.stream) || py_input_name(&call, arg.name, &name) ||
	    py_input_message(&call, arg.tensors, arg.meta, &outgoing) ||
	    input_base(&call, arg.base, &options.save.base))
		return py_abort(&call);
	options.save.stream = call.stream;
	PY_UNLOCKED(err = shmbuf_store_put(name, &outgoing.message, &options));
	return py_finish(&call, err, Py_None, NULL);
}

static PyObject *open_entry(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("open", 1, 1, name, names, base, verify, dtype, decode, device, pool);
	struct shmbuf_open_options options = { 0 };
	struct shmbuf_message message;
	const char *name = NULL;
	struct py_call call;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    parse_loading(arg.dtype, arg.decode, arg.device, arg.pool, &options.load) ||
	    py_to_bool(arg.verify, &options.verify))
		return NULL;
	if (py_begin(&call, NULL) || py_input_name(&call, arg.name, &name) ||
	    input_names(&call, arg.names, &options.load.names) ||
	    input_base(&call, arg.base, &options.load.base))
		return py_abort(&call);
	PY_UNLOCKED(err = shmbuf_store_open(name, &options, &message));
	return py_finish_message(&call, check_names_found(err), &message);
}

static PyObject *remove_entry(PY_UNUSED, PyObject *object)
{
	const char *name = NULL;
	struct py_call call;
	int err;

	if (py_begin(&call, NULL) || py_input_name(&call, object, &name))
		return py_abort(&call);
	PY_UNLOCKED(err = shmbuf_store_remove(name));
	return py_finish(&call, err, Py_None, NULL);
}

static PyObject *store_entries(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	struct shmbuf_store_entry *entries;
	size_t count;
	int err;

	PY_UNLOCKED(err = shmbuf_store_list(&entries, &count));
	if (err)
		return py_raise(err);

	PyObject *list = PyList_New(0);

	for (size_t i = 0; list && i < count; i++)
		py_append(&list, py_record("StoreEntry", "(Nkd)", py_from_text(entries[i].name),
					   entries[i].size, (double)entries[i].put_ns / 1e9));
	free(entries);
	return list;
}

static PyObject *store_info(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	struct shmbuf_store_info info;
	int err = shmbuf_store_get_info(&info);

	if (err)
		return py_raise(err);
	return py_record("StoreInfo", "(NsNkk)", PyUnicode_DecodeFSDefault(info.directory),
			 info.reason, PyBool_FromLong(info.in_memory), info.capacity,
			 info.available);
}

#define LOADING_SIGNATURE "dtype=None, decode=True, device=None, pool=None)\n--\n\n"

static PyMethodDef functions[] = {
	PY_METHOD(
		"save", save,
		"save(file, tensors, codec=None, *, base=None, meta=None, dtype=None, format=None, "
		"shard_size=None, stream=None, timeout=None)\n--\n\n"
		"Write an array, or a tree of arrays and plain values.\n\n"
		"A path appears whole or not at all, in the format of its extension: .shmbuf,\n"
		".safetensors, .npy or .bin (ND4J). A pipe or socket gets a frame, and a folder\n"
		"or an index.json gets safetensors shards.\n\n"
		"An open file is taken as by load(), and gets a frame unless `format` or\n"
		"its name says .npy or .safetensors. If its reader has gone, that is a\n"
		"BrokenPipeError."),
	PY_METHOD("load", load,
		  "load(file, *, names=None, base=None, mmap=None, timeout=None, " LOADING_SIGNATURE
		  "Read a file of any format, a model's folder, or the next message of an open "
		  "file,\n"
		  "pipe or socket. With names, only those tensors are read.\n\n"
		  "With mmap=True the file is mapped instead, and no other program may rewrite it."
		  "\n\n"
		  "`file` may also be a descriptor. EOFError marks the end of a stream.\n"
		  "`timeout` is the longest that the other side may stall; a socket's own\n"
		  "is not used. What a buffered pipe or socket has read ahead is used\n"
		  "first. Text mode, BytesIO, and files that compress or encrypt are\n"
		  "refused."),
	PY_METHOD("convert", convert,
		  "convert(source, target, codec=None, *, names=None, base=None, dtype=None, "
		  "format=None, "
		  "shard_size=None, timeout=None)\n--\n\nStream one file into another, in bounded "
		  "memory."),
	{ "describe", describe, METH_O,
	  "describe(path, /)\n--\n\nWhat a file holds, from its headers alone." },
	PY_METHOD("put", put,
		  "put(name, tensors, codec=None, *, base=None, meta=None, dtype=None, node=None, "
		  "stream=None)\n--\n\nMake or replace an entry of the named store. It outlives "
		  "this process."),
	PY_METHOD("open", open_entry,
		  "open(name, *, names=None, base=None, verify=False, " LOADING_SIGNATURE
		  "Map an entry of the named store. A write to its tensors stays private."),
	{ "remove", remove_entry, METH_O,
	  "remove(name, /)\n--\n\nRemove an entry of the named store. Its readers keep it." },
	{ "store_entries", store_entries, METH_NOARGS,
	  "store_entries()\n--\n\nEvery entry of the named store, sorted by name." },
	{ "store_info", store_info, METH_NOARGS,
	  "store_info()\n--\n\nWhere the named store is, and how much room it has." },
	{ NULL },
};

int py_init_file(PyObject *module)
{
	return PyModule_AddFunctions(module, functions);
}
