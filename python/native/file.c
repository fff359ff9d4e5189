/* Files, streams and the named store. */
#include "python/native/native.h"

#include "codecs/files/load.h"
#include "codecs/files/writer.h"

#include <shmbuf/store.h>

#include <stdlib.h>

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
	*out = (struct shmbuf_file_end){ NULL, -1 };
	if (is_path(object))
		return input_path(call, object, &out->path);

	PyObject *number = py_support("descriptor", "(O)", object);
	int64_t fd = -1;
	int err = number ? py_to_int(number, "a descriptor", 0, INT_MAX, &fd) : PY_RAISED;

	Py_XDECREF(number);
	out->fd = fd;
	return err;
}

/* A buffered file remembers its descriptor's position, which the library has moved. */
static int tell_file(PyObject *object, struct shmbuf_file_end end)
{
	return end.path ? 0 : py_discard(py_support("refresh_position", "(O)", object));
}

/* An open x.npy must not get a frame. A name with .bin says too little to rule one out. */
static int input_target(struct py_call *call, PyObject *object, struct shmbuf_file_end *out,
			struct shmbuf_save_options *options)
{
	enum shmbuf_format format;
	const char *name;
	int err = input_end(call, object, out);

	if (err || out->path || options->format)
		return err;

	PyObject *path = py_support("file_name", "(O)", object);

	if ((err = py_hold(call, path)) || (err = input_path(call, path, &name)))
		return err;
	if (!shmbuf_format_of_path(name, &format) && format != SHMBUF_FORMAT_ND4J)
		options->format = format;
	return 0;
}

/* To a writer, EPIPE is no orderly end. */
static int end_writing(int err, PyObject *target, struct shmbuf_file_end end)
{
	if (err == -EPIPE)
		py_raise_os_error(err);
	return err ? err : tell_file(target, end);
}

static int parse_saving(PyObject *codec, PyObject *dtype, PyObject *format,
			struct shmbuf_save_options *out)
{
	const char *format_name = NULL;
	int err = py_to_text(codec, "codec", &out->codec);

	if (err || (err = py_to_dtype(dtype, &out->dtype)) ||
	    (err = py_to_text(format, "format", &format_name)))
		return err;
	return format_name ? shmbuf_format_parse(format_name, &out->format) : 0;
}

static PyObject *save(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = { "save",
						 2,
						 3,
						 { "file", "tensors", "codec", "meta", "dtype",
						   "format", "stream", "timeout" } };
	enum {
		TARGET,
		TENSORS,
		CODEC,
		META,
		DTYPE,
		FORMAT,
		STREAM,
		TIMEOUT,
		COUNT
	};
	struct shmbuf_save_options options = { 0 };
	double timeout = SHMBUF_FOREVER;
	struct py_outgoing outgoing;
	struct shmbuf_file_end to = { 0 };
	struct py_call call;
	PyObject *arg[COUNT];
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = parse_saving(arg[CODEC], arg[DTYPE], arg[FORMAT], &options)) ||
	    (err = py_to_timeout(arg[TIMEOUT], &timeout)))
		return py_raise(err);
	if (!(err = py_begin(&call, arg[STREAM])) &&
	    !(err = input_target(&call, arg[TARGET], &to, &options)) &&
	    !(err = py_input_message(&call, arg[TENSORS], arg[META], &outgoing))) {
		options.stream = call.stream;
		PY_UNLOCKED(err = save_to(to, &outgoing.message, &options, timeout));
	}
	return py_finish(&call, end_writing(err, arg[TARGET], to), Py_None, NULL);
}

#define LOADING_PARAMETERS "dtype", "decode", "device", "pool"

/* `arg` are the LOADING_PARAMETERS. */
static int parse_loading(PyObject *const *arg, struct shmbuf_load_options *out)
{
	int device = SHMBUF_CPU;
	bool decode = true;

	if (py_to_dtype(arg[0], &out->dtype) || py_to_bool(arg[1], &decode) ||
	    py_to_device(arg[2], &device))
		return PY_RAISED;
	out->encoded = !decode;
	/* On the host a file is mapped, unless a pool is named. */
	return device == SHMBUF_CPU && !arg[3] ? 0 : py_to_pool(arg[3], arg[2], &out->pool);
}

static PyObject *load(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"load", 1, 1, { "file", "mmap", "timeout", LOADING_PARAMETERS }
	};
	enum {
		SOURCE,
		MMAP,
		TIMEOUT,
		LOADING,
		COUNT = LOADING + 4
	};
	struct shmbuf_load_options options = { 0 };
	double timeout = SHMBUF_FOREVER;
	struct shmbuf_message message;
	struct shmbuf_file_end from;
	struct py_call call;
	PyObject *arg[COUNT];
	bool map = false;
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = parse_loading(arg + LOADING, &options)) ||
	    (err = py_to_bool(arg[MMAP], &map)) || (err = py_to_timeout(arg[TIMEOUT], &timeout)))
		return py_raise(err);
	if (arg[MMAP])
		options.mapping = map ? SHMBUF_MAP_ALWAYS : SHMBUF_MAP_NEVER;
	if (!(err = py_begin(&call, NULL)) && !(err = input_end(&call, arg[SOURCE], &from)))
		PY_UNLOCKED(err = load_from(from, &options, timeout, &message));
	if (!err && (err = tell_file(arg[SOURCE], from)))
		shmbuf_message_release(&message);
	return py_finish_message(&call, err, &message);
}

static PyObject *convert(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"convert", 2, 3, { "source", "target", "codec", "dtype", "format", "timeout" }
	};
	enum {
		SOURCE,
		TARGET,
		CODEC,
		DTYPE,
		FORMAT,
		TIMEOUT,
		COUNT
	};
	struct shmbuf_save_options options = { 0 };
	struct shmbuf_convert_stats stats = { 0 };
	struct shmbuf_file_end from, to = { 0 };
	double timeout = SHMBUF_FOREVER;
	struct py_call call;
	PyObject *arg[COUNT];
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = parse_saving(arg[CODEC], arg[DTYPE], arg[FORMAT], &options)) ||
	    (err = py_to_timeout(arg[TIMEOUT], &timeout)))
		return py_raise(err);
	if (!(err = py_begin(&call, NULL)) && !(err = input_end(&call, arg[SOURCE], &from)) &&
	    !(err = input_target(&call, arg[TARGET], &to, &options)))
		PY_UNLOCKED(err = shmbuf_file_convert(from, to, &options, timeout, &stats));
	if (!(err = end_writing(err, arg[TARGET], to)))
		err = tell_file(arg[SOURCE], from);
	if (py_end(&call, err))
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
			"StoredTensor", "(NNsNkk)", py_from_dtype(entry->tensor.dtype),
			py_from_shape(entry->tensor.rank, entry->tensor.shape), stored->codec,
			PyBool_FromLong(stored->lossy), stored->size, stored->stored_size);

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
	int err = py_begin(&call, NULL);

	if (!err && !(err = input_path(&call, object, &path)))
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
	static struct py_signature signature = {
		"put", 2, 3, { "name", "tensors", "codec", "meta", "dtype", "node", "stream" }
	};
	enum {
		NAME,
		TENSORS,
		CODEC,
		META,
		DTYPE,
		NODE,
		STREAM,
		COUNT
	};
	struct shmbuf_put_options options = { 0 };
	struct py_outgoing outgoing;
	const char *name = NULL;
	struct py_call call;
	PyObject *arg[COUNT];
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = parse_saving(arg[CODEC], arg[DTYPE], NULL, &options.save)) ||
	    (err = py_to_placement(arg[NODE], &options.placement, &options.near)))
		return py_raise(err);
	if (!(err = py_begin(&call, arg[STREAM])) &&
	    !(err = py_input_name(&call, arg[NAME], &name)) &&
	    !(err = py_input_message(&call, arg[TENSORS], arg[META], &outgoing))) {
		options.save.stream = call.stream;
		PY_UNLOCKED(err = shmbuf_store_put(name, &outgoing.message, &options));
	}
	return py_finish(&call, err, Py_None, NULL);
}

static PyObject *open_entry(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"open", 1, 1, { "name", "verify", LOADING_PARAMETERS }
	};
	enum {
		NAME,
		VERIFY,
		LOADING,
		COUNT = LOADING + 4
	};
	struct shmbuf_open_options options = { 0 };
	struct shmbuf_message message;
	const char *name = NULL;
	struct py_call call;
	PyObject *arg[COUNT];
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = parse_loading(arg + LOADING, &options.load)) ||
	    (err = py_to_bool(arg[VERIFY], &options.verify)))
		return py_raise(err);
	if (!(err = py_begin(&call, NULL)) && !(err = py_input_name(&call, arg[NAME], &name)))
		PY_UNLOCKED(err = shmbuf_store_open(name, &options, &message));
	return py_finish_message(&call, err, &message);
}

static PyObject *remove_entry(PY_UNUSED, PyObject *object)
{
	const char *name = NULL;
	struct py_call call;
	int err = py_begin(&call, NULL);

	if (!err && !(err = py_input_name(&call, object, &name)))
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
	PY_METHOD("save", save,
		  "save(file, tensors, codec=None, *, meta=None, dtype=None, format=None, "
		  "stream=None, timeout=None)\n--\n\n"
		  "Write an array, or a mapping of names to arrays.\n\n"
		  "A path appears whole or not at all, in the format of its extension: .shmbuf,\n"
		  ".safetensors, .npy or .bin (ND4J). A pipe or socket gets a frame."),
	PY_METHOD(
		"load", load,
		"load(file, *, mmap=None, timeout=None, " LOADING_SIGNATURE
		"Read a file of any format, or the next message of an open file, pipe or socket."),
	PY_METHOD("convert", convert,
		  "convert(source, target, codec=None, *, dtype=None, format=None, timeout=None)"
		  "\n--\n\nStream one file into another, in bounded memory."),
	{ "describe", describe, METH_O,
	  "describe(path, /)\n--\n\nWhat a file holds, from its headers alone." },
	PY_METHOD("put", put,
		  "put(name, tensors, codec=None, *, meta=None, dtype=None, node=None, stream=None)"
		  "\n--\n\nMake or replace an entry of the named store. It outlives this process."),
	PY_METHOD("open", open_entry,
		  "open(name, *, verify=False, " LOADING_SIGNATURE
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
