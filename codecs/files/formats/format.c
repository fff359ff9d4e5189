/* Finding a format by its name, its extension or the first bytes of a file. */
#include "codecs/files/formats/format.h"

#include "codecs/files/shards/shards.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Far enough into a zip archive for its first member's name. */
#define CLUE_REACH 512

static const struct format *const formats[] = {
	[SHMBUF_FORMAT_FRAME] = &frame_format,
	[SHMBUF_FORMAT_NPY] = &npy_format,
	[SHMBUF_FORMAT_SAFETENSORS] = &safetensors_format,
	[SHMBUF_FORMAT_ND4J] = &nd4j_format,
};

#define RESAVE                                                                                     \
	"; shmbuf never runs pickles, so load it with its own library and save it as safetensors"

/* What people mistake for a tensor file. The first row that matches is taken. */
static const struct lookalike {
	const char *start;
	const char *clue; /* somewhere within CLUE_REACH; NULL for none */
	const char *what;
} lookalikes[] = {
	{ "version ht", NULL, "a Git LFS pointer, not the data; fetch that with `git lfs pull`" },
	{ "PK\3\4", ".npy", "a NumPy .npz archive; unzip it to get its .npy files" },
	{ "PK\3\4", "data.pkl", "a PyTorch checkpoint, which holds a pickle" RESAVE },
	{ "PK\3\4", "/data/", "a PyTorch checkpoint, which holds a pickle" RESAVE },
	{ "PK\3\4", "configuration.json", "a Deeplearning4j model; unzip its coefficients.bin" },
	{ "PK\3\4", "coefficients.bin", "a Deeplearning4j model; unzip its coefficients.bin" },
	{ "PK", NULL, "a zip archive, such as an .npz or a PyTorch checkpoint" },
	{ "\x80\2\x8a\n\x6c\xfc", NULL, "an old PyTorch checkpoint, which is a pickle" RESAVE },
	{ "\x80\2", NULL, "a Python pickle" RESAVE },
	{ "\x80\3", NULL, "a Python pickle" RESAVE },
	{ "\x80\4", NULL, "a Python pickle" RESAVE },
	{ "\x80\5", NULL, "a Python pickle" RESAVE },
	{ "\x1f\x8b", NULL, "compressed with gzip; pipe it through `gunzip`" },
	{ "\x28\xb5\x2f\xfd", NULL, "compressed with zstd; pipe it through `unzstd`" },
	{ "\x89HDF", NULL, "an HDF5 file" },
	{ "GGUF", NULL, "a GGUF file" },
	{ "<!", NULL, "a web page, perhaps from a download that failed" },
	{ "<html", NULL, "a web page, perhaps from a download that failed" },
};

const struct format *format_find(enum shmbuf_format id)
{
	return (size_t)id < ARRAY_SIZE(formats) ? formats[id] : NULL;
}

const char *shmbuf_format_name(enum shmbuf_format format)
{
	return format_find(format) ? formats[format]->name : "unknown";
}

int shmbuf_format_parse(const char *name, enum shmbuf_format *out)
{
	for (size_t id = SHMBUF_FORMAT_FRAME; id < ARRAY_SIZE(formats); id++) {
		if (!strcasecmp_l(name, formats[id]->name, c_locale()) ||
		    !strcasecmp_l(name, formats[id]->extension + 1, c_locale())) {
			*out = id;
			return 0;
		}
	}
	return fail(EINVAL, "unknown format '%.256s'; there are shmbuf, npy, safetensors and nd4j",
		    name);
}

const struct format *format_of_extension(const char *path)
{
	const char *extension = strrchr(path, '.');

	for (size_t id = SHMBUF_FORMAT_FRAME; extension && id < ARRAY_SIZE(formats); id++)
		if (!strcasecmp_l(extension, formats[id]->extension, c_locale()))
			return formats[id];
	return NULL;
}

int shmbuf_format_of_path(const char *path, enum shmbuf_format *out)
{
	const struct format *format = names_index(path) || names_folder(path)
					      ? &shards_format
					      : format_of_extension(path);
	struct stat info;

	if (format) {
		*out = format->id;
		return 0;
	}
	if (stat(path, &info) || S_ISREG(info.st_mode))
		return fail(EINVAL,
			    "%s: the extension names no format; use .shmbuf, .safetensors, "
			    ".npy, .bin for ND4J, or a final / for a model's folder",
			    path);
	*out = SHMBUF_FORMAT_FRAME;
	return 0;
}

static bool looks_like(const char *start, size_t size, const struct lookalike *row)
{
	size_t length = strlen(row->start);

	return size >= length && !memcmp(start, row->start, length) &&
	       (!row->clue || memmem(start, MIN(size, CLUE_REACH), row->clue, strlen(row->clue)));
}

static const struct format *match_signature(const char *start, size_t size)
{
	for (size_t id = SHMBUF_FORMAT_FRAME; id < ARRAY_SIZE(formats); id++)
		if (size >= SIGNATURE_SIZE && formats[id]->recognise((const unsigned char *)start))
			return formats[id];
	return NULL;
}

int format_recognise(const char *start, size_t size, const struct format **out)
{
	*out = match_signature(start, size);
	if (size >= SIGNATURE_SIZE && shards_format.recognise((const unsigned char *)start))
		*out = &shards_format;
	if (*out)
		return 0;
	for (size_t i = 0; i < ARRAY_SIZE(lookalikes); i++)
		if (looks_like(start, size, &lookalikes[i]))
			return fail(EBADMSG, "it is %s", lookalikes[i].what);
	if (size < SIGNATURE_SIZE)
		return fail(EBADMSG, "it is cut short: no format has fewer than %d bytes",
			    SIGNATURE_SIZE);
	return fail(EBADMSG, "it is not a .shmbuf, safetensors, .npy or ND4J file, or its start is "
			     "damaged");
}

/* The start of a message that was cut short is no trailer. */
bool format_is_trailer(const struct format *before, const char *start, size_t size)
{
	return before && before->allows_trailer && !match_signature(start, size) &&
	       memcmp(start, FRAME_MAGIC, MIN(size, strlen(FRAME_MAGIC))) != 0 &&
	       memcmp(start, NPY_MAGIC, MIN(size, strlen(NPY_MAGIC))) != 0;
}

struct descriptor_text format_descriptor(int fd)
{
	struct descriptor_text out;

	if (fd == STDIN_FILENO || fd == STDOUT_FILENO)
		snprintf(out.text, sizeof(out.text), "standard %s", fd ? "output" : "input");
	else
		snprintf(out.text, sizeof(out.text), "descriptor %d", fd);
	return out;
}
