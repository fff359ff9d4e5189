/* The Encoder type, for the calls that take one as their codec. */
#ifndef PYTHON_ENCODER_H
#define PYTHON_ENCODER_H

#include "python/native/native.h"

#include <shmbuf/codec.h>
#include <shmbuf/cuda.h>

struct py_encoder {
	PyObject ob_base;
	struct shmbuf_encoder *encoder;
	PyObject *spec;
	struct shmbuf_encoder_options options;
	bool busy;

	/* The last GPU work on its residuals. */
	struct shmbuf_cuda_event *event;
	int event_device;
};

/* The Encoder that `object` is, or NULL. */
struct py_encoder *py_as_encoder(PyObject *object);

/* Claim it for a call whose operands are known, and order that call after its last GPU work. */
int py_encoder_begin(struct py_encoder *self, struct py_call *call);

/* End a claim that succeeded. Returns `err`, or else its own error. */
int py_encoder_end(struct py_encoder *self, const struct py_call *call, int err);

#endif
