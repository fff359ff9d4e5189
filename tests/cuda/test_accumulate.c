/* Accumulate over any mix of GPUs and host memory gives the bits that the CPU does. */
#include "tests/cuda/fixtures.h"

#include "shmbuf/base/util.h"

#include <stdlib.h>
#include <string.h>

#define MAX_INPUTS 8

/* Beside the devices: host memory that is in no pool. */
#define PAGEABLE (-1)

static struct shmbuf_tensor random_floats(enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor values, cast = { 0 };

	assert_ok(shmbuf_tensor_alloc(&values, NULL, SHMBUF_FLOAT32, 1, &count));
	for (int64_t i = 0; i < count; i++)
		((float *)values.data)[i] = (float)(int32_t)random_u64() * 0x1p-31F;
	assert_ok(shmbuf_cast(&cast, &values, dtype, NULL, NULL));
	shmbuf_tensor_release(&values);
	return cast;
}

static struct shmbuf_tensor random_input(enum shmbuf_dtype dtype, int64_t count, const char *codec)
{
	struct shmbuf_tensor raw = random_floats(dtype, count), encoded;

	assert_ok(shmbuf_encode(&encoded, &raw, codec, NULL));
	shmbuf_tensor_release(&raw);
	return encoded;
}

static struct shmbuf_tensor placed(const struct shmbuf_tensor *tensor, int place)
{
	struct shmbuf_tensor copy = *tensor;

	if (place != PAGEABLE)
		return copy_on(place, tensor);
	copy.data = bytes_of(tensor, NULL);
	assert_ok(shmbuf_buffer_wrap(copy.data, shmbuf_tensor_nbytes(tensor), SHMBUF_CPU, free,
				     copy.data, &copy.buffer));
	return copy;
}

static int random_place(void)
{
	return (int)random_below(shmbuf_cuda_device_count() + 2) - 1;
}

static void assert_same_bits(const struct shmbuf_tensor *actual,
			     const struct shmbuf_tensor *expected, shmbuf_stream stream)
{
	void *bytes = bytes_of(actual, stream);

	assert_true(!memcmp(bytes, expected->data, shmbuf_tensor_nbytes(expected)));
	free(bytes);
}

static void check_random_mix(int64_t most_elements, int out_place)
{
	static const char *const codecs[] = { "raw",  "raw",	       "raw",	    "bf16",
					      "int8", "threshold:0.9", "bitmap:0.5" };
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_FLOAT32, SHMBUF_FLOAT32, SHMBUF_FLOAT16,
						    SHMBUF_FLOAT64 };
	struct shmbuf_accumulate_options options = { .op = random_below(2),
						     .add = !random_below(3) };
	struct shmbuf_tensor on_host[MAX_INPUTS], spread[MAX_INPUTS];
	enum shmbuf_dtype dtype = dtypes[random_below(ARRAY_SIZE(dtypes))];
	int64_t count = most_elements - (int64_t)random_below(most_elements / 2);
	size_t inputs = 1 + random_below(MAX_INPUTS);
	struct shmbuf_tensor expected = random_floats(dtype, count),
			     out = placed(&expected, out_place);

	for (size_t i = 0; i < inputs; i++) {
		on_host[i] = random_input(dtype, count, codecs[random_below(ARRAY_SIZE(codecs))]);
		spread[i] = placed(&on_host[i], random_place());
	}
	if (!random_below(3)) {
		size_t alias = random_below(inputs);

		shmbuf_tensor_release(&on_host[alias]);
		shmbuf_tensor_release(&spread[alias]);
		shmbuf_tensor_share(&on_host[alias], &expected);
		shmbuf_tensor_share(&spread[alias], &out);
	}
	assert_ok(shmbuf_accumulate(&expected, on_host, inputs, &options));
	assert_ok(shmbuf_accumulate(&out, spread, inputs, &options));
	assert_same_bits(&out, &expected, NULL);
	for (size_t i = 0; i < inputs; i++) {
		shmbuf_tensor_release(&on_host[i]);
		shmbuf_tensor_release(&spread[i]);
	}
	shmbuf_tensor_release(&expected);
	shmbuf_tensor_release(&out);
}

static void any_mix_gives_the_bits_of_the_cpu(void)
{
	for (int round = 0; round < 20; round++)
		check_random_mix(10000, random_place());
}

/* The simulated GPU is made small, so that a slice is too. */
static void any_mix_gives_the_same_bits_in_slices(void)
{
	setenv("CUSIM_MEMORY_MIB", "32", 1);
	for (int round = 0; round < 8; round++) {
		check_random_mix(150000, random_place());
		trim_all_pools();
	}
}

static void inputs_larger_than_the_gpus_memory_are_added(void)
{
	struct shmbuf_tensor ramp = ramp_on(SHMBUF_CPU, MIB / 2, 1), inputs[MAX_INPUTS], out;
	struct shmbuf_accumulate_options mean = { .op = SHMBUF_MEAN };

	setenv("CUSIM_MEMORY_MIB", "8", 1);
	out = ramp_on(GPU0, MIB / 2, 0);
	inputs[0] = placed(&ramp, PAGEABLE);
	for (size_t i = 1; i < MAX_INPUTS; i++)
		inputs[i] = inputs[0];
	assert_ok(shmbuf_accumulate(&out, inputs, MAX_INPUTS, &mean));
	assert_true(holds_ramp(&out, 1, NULL));
}

static void peers_and_pinned_segments_are_read_in_place_by_one_launch(void)
{
	struct shmbuf_tensor inputs[MAX_INPUTS], out = ramp_on(GPU0, 1024, 0);
	struct shmbuf_accumulate_options mean = { .op = SHMBUF_MEAN };

	for (int i = 0; i < MAX_INPUTS; i++)
		inputs[i] = ramp_on(i % (shmbuf_cuda_device_count() + 1), 1024, 2.0F * i);
	assert_ok(shmbuf_accumulate(&out, inputs, MAX_INPUTS, &mean));

	long launches = CUSIM(calls)("cuLaunch"), copies = CUSIM(calls)("cuMemcpy");
	long allocations = CUSIM(calls)("cuMemAlloc");

	assert_ok(shmbuf_accumulate(&out, inputs, MAX_INPUTS, &mean));
	assert_int_equal(CUSIM(calls)("cuLaunch"), launches + 1);
	assert_int_equal(CUSIM(calls)("cuMemcpy"), copies);
	assert_int_equal(CUSIM(calls)("cuMemAlloc"), allocations);
	assert_true(holds_ramp(&out, 7, NULL));
}

/* Each input's own stream is late with it, and overwrites it straight after the call. */
static void the_call_orders_every_gpus_stream(void)
{
	int count = MIN(shmbuf_cuda_device_count(), MAX_INPUTS);
	struct shmbuf_accumulate_options options = { .op = SHMBUF_MEAN,
						     .stream = new_stream(GPU0) };
	struct shmbuf_tensor inputs[MAX_INPUTS], out = ramp_on(GPU0, 1000, 0);
	struct shmbuf_tensor fives[MAX_INPUTS], nines[MAX_INPUTS];

	for (int i = 1; i < count; i++) {
		inputs[i] = ramp_on(SHMBUF_CUDA(i), 1000, 0);
		fives[i] = ramp_on(SHMBUF_CUDA(i), 1000, 5);
		nines[i] = ramp_on(SHMBUF_CUDA(i), 1000, 9);
	}
	inputs[0] = ramp_on(GPU0, 1000, 5);
	assert_ok(shmbuf_accumulate(&out, inputs, count, &options));
	for (int late = 0; late < 2; late++) {
		for (int i = 1; i < count; i++) {
			if (late)
				stream_delay(SHMBUF_CUDA(i), NULL);
			assert_ok(shmbuf_tensor_copy(&inputs[i], &fives[i], NULL));
		}
		if (!late)
			stream_delay(GPU0, options.stream);
		assert_ok(shmbuf_accumulate(&out, inputs, count, &options));
		for (int i = 1; i < count; i++)
			assert_ok(shmbuf_tensor_copy(&inputs[i], &nines[i], NULL));
		assert_true(holds_ramp(&out, 5, options.stream));
	}
}

static void an_average_is_written_back_to_every_input(void)
{
	struct shmbuf_accumulate_options options = { .op = SHMBUF_MEAN, .write_back = true };
	int count = MIN(shmbuf_cuda_device_count() + 2, MAX_INPUTS);
	struct shmbuf_tensor inputs[MAX_INPUTS];

	for (int i = 0; i < count; i++) {
		struct shmbuf_tensor ramp = ramp_on(SHMBUF_CPU, 5000, 2.0F * i);

		inputs[i] = placed(&ramp, i - 1);
	}
	options.stream = new_stream(GPU0);
	assert_ok(shmbuf_cuda_stream_synchronize(GPU0, NULL));
	stream_delay(GPU0, options.stream);
	assert_ok(shmbuf_accumulate(&inputs[2], inputs, count, &options));
	for (int i = 0; i < count; i++)
		assert_true(holds_ramp(&inputs[i], count - 1.0F, i == 2 ? options.stream : NULL));
}

static void unequal_shapes_write_nothing(void)
{
	struct shmbuf_tensor inputs[] = { ramp_on(GPU0, 1000, 1), ramp_on(GPU1, 1000, 2),
					  ramp_on(SHMBUF_CPU, 999, 3) };
	struct shmbuf_accumulate_options options = { .write_back = true };

	assert_fails(shmbuf_accumulate(&inputs[0], inputs, 3, &options), EINVAL, "(999,)");
	for (int i = 0; i < 3; i++)
		assert_true(holds_ramp(&inputs[i], 1.0F + i, NULL));
}

#define ON_EACH_TOPOLOGY(test, count)                                                              \
	ON_MACHINE(test, .gpus = (count)), ON_MACHINE(test, .gpus = (count), .peers = "partial"),  \
		ON_MACHINE(test, .gpus = (count), .peers = "absent"),                              \
		ON_MACHINE(test, .gpus = (count), .peers = "lying")

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(any_mix_gives_the_bits_of_the_cpu, .gpus = 1),
		ON_EACH_TOPOLOGY(any_mix_gives_the_bits_of_the_cpu, 2),
		ON_EACH_TOPOLOGY(any_mix_gives_the_bits_of_the_cpu, 4),
		ON_EACH_TOPOLOGY(any_mix_gives_the_bits_of_the_cpu, 8),
		ON_MACHINE(any_mix_gives_the_same_bits_in_slices, .gpus = 4, .peers = "partial"),
		ON_MACHINE(inputs_larger_than_the_gpus_memory_are_added, .gpus = 1),
		ON_MACHINE(peers_and_pinned_segments_are_read_in_place_by_one_launch, .gpus = 1,
			   .simulated = true),
		ON_MACHINE(peers_and_pinned_segments_are_read_in_place_by_one_launch, .gpus = 4,
			   .simulated = true),
		ON_MACHINE(the_call_orders_every_gpus_stream, .gpus = 2),
		ON_MACHINE(the_call_orders_every_gpus_stream, .gpus = 4, .peers = "partial"),
		ON_MACHINE(an_average_is_written_back_to_every_input, .gpus = 1),
		ON_EACH_TOPOLOGY(an_average_is_written_back_to_every_input, 4),
		ON_MACHINE(unequal_shapes_write_nothing, .gpus = 2),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
