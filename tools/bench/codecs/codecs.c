/* Casts, lossy codecs and accumulate on real gradients and weights, beside a bare move of their
 * bytes. */
#include "shmbuf/base/util.h"
#include "tools/bench/bench.h"
#include "tools/bench/codecs/bare_move.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SUMMED 8

/* The share of the elements that threshold and bitmap are set to send. */
#define SPARSE "adaptive:0.01"
#define DENSE "adaptive:0.2"

struct setting {
	const char *file; /* of real_data.py */
	const char *label;
	uint64_t size; /* as float32 */
	enum shmbuf_dtype dtype;
	unsigned threads; /* 0 for all */
};

struct job {
	char spec[64];
	struct shmbuf_tensor values, inputs[SUMMED], out, residual;
	struct shmbuf_codec_state state;
	struct bare_move move;
};

static void real_path(char path[static 4096], const struct setting *setting)
{
	const char *folder = getenv("SHMBUF_BENCH_DATA");

	snprintf(path, 4096, "%s/%s.safetensors", folder ? folder : "build/data", setting->file);
}

/* The weight matrices of the model's layers, or their gradients, end to end and over again. */
static struct shmbuf_tensor real_values(const struct setting *setting)
{
	int64_t count = (int64_t)(setting->size / sizeof(float));
	struct shmbuf_tensor floats, values = { 0 };
	struct shmbuf_message file;
	char path[4096];

	real_path(path, setting);
	bench_check(shmbuf_file_load(path, NULL, &file));
	bench_check(shmbuf_tensor_alloc(&floats, NULL, SHMBUF_FLOAT32, 1, &count));
	for (uint64_t done = 0, i = 0; done < setting->size; i = (i + 1) % file.count) {
		const struct shmbuf_tensor *tensor = &file.entries[i].tensor;
		uint64_t size = MIN(shmbuf_tensor_nbytes(tensor), setting->size - done);

		if (tensor->rank == 2 && strstr(file.entries[i].name, ".h.")) {
			memcpy((char *)floats.data + done, tensor->data, size);
			done += size;
		}
	}
	shmbuf_message_release(&file);
	if (setting->dtype == SHMBUF_FLOAT32)
		return floats;
	bench_check(shmbuf_cast(&values, &floats, setting->dtype, NULL, NULL));
	shmbuf_tensor_release(&floats);
	return values;
}

static bool begin(struct job *job, const struct setting *setting, const char *verb,
		  const char *codec)
{
	bool is_sparse = !strcmp(codec, "threshold");
	char path[4096];

	*job = (struct job){ 0 };
	if (!bench_case("%s/%s/%s/%s/%s", verb, codec, shmbuf_dtype_name(setting->dtype),
			setting->label, setting->threads ? "1t" : "all"))
		return false;
	real_path(path, setting);
	if (access(path, R_OK)) {
		bench_skip("no real data; set SHMBUF_BENCH_DATA");
		return false;
	}
	shmbuf_set_num_threads(setting->threads);
	job->values = real_values(setting);
	snprintf(job->spec, sizeof(job->spec), "%s", codec);
	if (is_sparse || !strcmp(codec, "bitmap")) {
		bench_check(
			shmbuf_encode(&job->out, &job->values, is_sparse ? SPARSE : DENSE, NULL));
		snprintf(job->spec, sizeof(job->spec), "%s:%g", codec, ((float *)job->out.data)[2]);
		shmbuf_tensor_release(&job->out);
	}
	return true;
}

static void move_bytes(void *context)
{
	bare_move_run(&((struct job *)context)->move);
}

/* The bare move writes an output of its own, as large as `written`. */
static void finish(struct job *job, void (*ours)(void *context), const struct shmbuf_tensor *read,
		   int read_count, uint64_t written)
{
	struct shmbuf_buffer *out;

	bench_check(shmbuf_pool_alloc(NULL, written, &out));
	job->move.input_count = read_count;
	job->move.input_size = shmbuf_tensor_nbytes(read);
	job->move.out = shmbuf_buffer_data(out);
	job->move.out_size = written;
	for (int i = 0; i < read_count; i++)
		job->move.inputs[i] = read[i].data;
	bare_move_tune(&job->move);
	bench_compare(ours, written ? "moving the bytes" : "a bare read", move_bytes, job);
	shmbuf_buffer_unref(out);
	for (int i = 0; i < SUMMED; i++)
		shmbuf_tensor_release(&job->inputs[i]);
	shmbuf_tensor_release(&job->values);
	shmbuf_tensor_release(&job->out);
	shmbuf_tensor_release(&job->residual);
}

static void encode(void *context)
{
	struct job *job = context;

	shmbuf_tensor_release(&job->out);
	bench_check(shmbuf_encode(&job->out, &job->values, job->spec, NULL));
}

static void decode(void *context)
{
	struct job *job = context;

	bench_check(shmbuf_decode(&job->out, job->inputs, NULL, NULL));
}

static void accumulate(void *context)
{
	struct job *job = context;

	bench_check(shmbuf_accumulate(&job->out, job->inputs, SUMMED, NULL));
}

static void time_encode(const struct setting *setting, const char *codec)
{
	struct job job;

	if (!begin(&job, setting, "encode", codec))
		return;
	encode(&job);
	finish(&job, encode, &job.values, 1,
	       job.out.codec == SHMBUF_CODEC_THRESHOLD ? 0 : job.out.encoded_size);
}

static void encode_next(void *context)
{
	struct job *job = context;
	struct shmbuf_encode_options options = { .residual = &job->residual, .state = &job->state };

	shmbuf_tensor_release(&job->out);
	bench_check(shmbuf_encode(&job->out, &job->values, job->spec, &options));
}

static void time_encode_with_residual(const struct setting *setting, const char *codec)
{
	struct job job;

	if (!begin(&job, setting, "encode-residual", codec))
		return;
	encode_next(&job);
	bench_check(shmbuf_tensor_clone(job.inputs, &job.values, NULL, NULL));
	job.move.updated = job.inputs->data;
	finish(&job, encode_next, &job.values, 1, job.out.encoded_size);
}

static void time_decode(const struct setting *setting, const char *codec)
{
	struct job job;

	if (!begin(&job, setting, "decode", codec))
		return;
	bench_check(shmbuf_encode(job.inputs, &job.values, job.spec, NULL));
	shmbuf_tensor_share(&job.out, &job.values);
	finish(&job, decode, job.inputs, 1, shmbuf_tensor_nbytes(&job.out));
}

static void time_cast(struct setting setting, enum shmbuf_dtype from, enum shmbuf_dtype to)
{
	struct job job;

	setting.dtype = from;
	if (!begin(&job, &setting, "cast-to", shmbuf_dtype_name(to)))
		return;
	shmbuf_tensor_share(job.inputs, &job.values);
	bench_check(shmbuf_cast(&job.out, job.inputs, to, NULL, NULL));
	finish(&job, decode, job.inputs, 1, shmbuf_tensor_nbytes(&job.out));
}

static void time_accumulate(const struct setting *setting, const char *codec)
{
	struct job job;

	if (!begin(&job, setting, "accumulate-8", codec))
		return;
	for (int i = 0; i < SUMMED; i++)
		bench_check(shmbuf_encode(&job.inputs[i], &job.values, job.spec, NULL));
	shmbuf_tensor_share(&job.out, &job.values);
	finish(&job, accumulate, job.inputs, SUMMED, shmbuf_tensor_nbytes(&job.out));
}

static void time_codecs(const struct setting *setting, const char *const *codecs, bool sums)
{
	for (; *codecs; codecs++) {
		time_encode(setting, *codecs);
		time_decode(setting, *codecs);
		if (sums)
			time_accumulate(setting, *codecs);
	}
}

BENCH_GROUP(codecs)
{
	static const char *const all[] = { "fp16",  "bf16", "fp8e4m3",	 "fp8e5m2", "int8", "uint8",
					   "int16", "int4", "threshold", "bitmap",  NULL };
	static const char *const some[] = { "fp16", "int8", "threshold", "bitmap", NULL };
	static const enum shmbuf_dtype casts[][2] = {
		{ SHMBUF_FLOAT32, SHMBUF_FLOAT8_E4M3FN }, { SHMBUF_FLOAT32, SHMBUF_FLOAT8_E5M2 },
		{ SHMBUF_FLOAT32, SHMBUF_INT8 },	  { SHMBUF_FLOAT32, SHMBUF_FLOAT64 },
		{ SHMBUF_BFLOAT16, SHMBUF_FLOAT16 },
	};

	for (int threads = 1; threads >= 0; threads--) {
		struct setting large = { "g0", "gradients-64MiB", 64 * MIB, SHMBUF_FLOAT32,
					 threads };

		time_accumulate(&large, "raw");
		time_codecs(&large, all, true);
		for (size_t i = 0; i < ARRAY_SIZE(casts); i++) {
			time_cast(large, casts[i][0], casts[i][1]);
			time_cast(large, casts[i][1], casts[i][0]);
		}
		time_encode_with_residual(&large, "bf16");
		time_encode_with_residual(&large, "int8");
		time_encode_with_residual(&large, "adaptive");
		time_codecs(
			&(struct setting){ "gpt2", "weights-1GiB", GIB, SHMBUF_FLOAT32, threads },
			some, false);
	}

	const struct setting others[] = {
		{ "g0", "gradients-64KiB", 64 * KIB, SHMBUF_FLOAT32, 1 },
		{ "gpt2", "weights-5MB", 5000000, SHMBUF_FLOAT32, 1 },
		{ "gpt2", "weights-100MB", 200000000, SHMBUF_BFLOAT16, 1 },
		{ "gpt2", "weights-100MB", 50000000, SHMBUF_FLOAT64, 1 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		time_codecs(&others[i], some, false);
	time_accumulate(&others[0], "raw");
	time_accumulate(&others[1], "raw");
}
