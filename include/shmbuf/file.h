/*
 * Messages in files and on streams: the frame (.shmbuf), .npy, safetensors, and ND4J's arrays.
 * A reader knows the format by the content. A malformed, cut or damaged input, or a file that
 * changes while it is read, is -EBADMSG, with a sentence that names the file and the cause.
 *
 * A path may also be a model's folder, or its index.json: its safetensors shards are one message.
 *
 * A change during a read shows in a frame's checksums. The other formats rely on size, mtime and
 * ctime, so a chmod or mv fails the read too, and a write that is not dated goes unseen: one
 * through a shared mapping, or before Linux 6.13 one in the same clock tick as the last. Removing a
 * file, or replacing it as this library does, disturbs no reader.
 *
 * Sizes are checked against the file before memory is allocated. A header takes about twice its
 * size, and 400 bytes for each tensor, or 1.2 KB in Python. Saving and converting go
 * SHMBUF_PIECE_ELEMENTS at a time. Only these are held whole: the input of "flexible" and
 * "adaptive", an encoded piece, and in a conversion a tensor that is not in C order, or a tie that
 * goes to safetensors.
 *
 * A save follows a symbolic link, and keeps the mode of the file that it replaces. A kill can leave
 * a hidden .shmbuf-* file on a file system without O_TMPFILE, such as NFS, or in the last step of a
 * replacement, which the next save clears.
 *
 * A folder stands for its model.safetensors, else its index, else its only .safetensors or .shmbuf
 * file. Links are followed, but an index cannot name a path outside its folder, and the meta is the
 * first shard's. A folder that is written gets model.safetensors if there is one shard, and empty
 * meta becomes {"format":"pt"}. No file appears until all are whole, so each shard takes a
 * descriptor meanwhile. A kill while they are linked can leave no index, but never a mix of two
 * models.
 *
 * Safetensors data at any alignment is read. Meta that is not a JSON object of strings is kept in
 * hexadecimal under the key shmbuf.meta.hex, and either way it comes back byte for byte. A tree's
 * structure is under shmbuf.structure, which for shards is in the index's metadata. F4 with an even
 * last axis is float4_e2m1fn_x2 with that axis halved, as in PyTorch. With an odd one it is
 * float4_e2m1fn, which like F6_E2M3 and F6_E3M2 has a value in each byte in memory. Saving packs
 * those again, the first in the lowest bits, and they must fill whole bytes.
 *
 * ND4J's three generations of header are read, with permuted strides and with NOOP, GZIP, FLOAT16,
 * FLOAT8, INT8, UINT8, INT16 and THRESHOLD records. Files are written with the header of
 * 1.0.0-beta4 and later, in C order, plain or as a GZIP record.
 */
#ifndef SHMBUF_FILE_H
#define SHMBUF_FILE_H

#include <shmbuf/message.h>

/** What the tensor is called in a format that holds one array and no name. */
#define SHMBUF_UNNAMED "tensor"

enum shmbuf_format {
	SHMBUF_FORMAT_AUTO = 0, /* by the extension, in any letter case; the frame on a stream */
	SHMBUF_FORMAT_FRAME = 1,
	SHMBUF_FORMAT_NPY = 2,
	SHMBUF_FORMAT_SAFETENSORS = 3,
	SHMBUF_FORMAT_ND4J = 4,
};

/** "shmbuf", "npy", "safetensors" or "nd4j". */
SHMBUF_API const char *shmbuf_format_name(enum shmbuf_format format);
SHMBUF_API int shmbuf_format_parse(const char *name, enum shmbuf_format *out);

/** The format that saving to `path` would choose, or -EINVAL: for a check before long work. */
SHMBUF_API int shmbuf_format_of_path(const char *path, enum shmbuf_format *out);

/**
 * A mapping is private: a write to the tensor never reaches the file, and saving over the file with
 * this library leaves the tensor as it was. But a program that rewrites the file in place, as cp
 * and numpy.save() do, changes the tensor or makes its use end in SIGBUS.
 */
enum shmbuf_mapping {
	SHMBUF_MAP_AUTO = 0,   /* read a file, and map an entry of the store */
	SHMBUF_MAP_ALWAYS = 1, /* map whatever lies in the file as it does in memory */
	SHMBUF_MAP_NEVER = 2,
};

struct shmbuf_load_options {
	/*
	 * Cast to this. A floating dtype leaves the other tensors alone in a message that has
	 * floating ones, so that indices, masks and opaque dtypes survive.
	 */
	enum shmbuf_dtype dtype;
	enum shmbuf_mapping mapping;
	bool encoded;		  /* leave a frame's encoded tensors so, unless they are cast */
	struct shmbuf_pool *pool; /* copy into this, on any device. NULL: memory of no pool */
	/*
	 * After any cast, encode as shmbuf_message_encode() would, but while reading, so that the
	 * raw message is never in memory. Payloads go to `pool`, or else to the default pool.
	 */
	const char *codec;
	const char *const *names; /* as for shmbuf_reader_select(), during this call */
	/*
	 * Deltas are decoded against the tensors of their names here, also with `encoded`, and the
	 * codec "delta" encodes against them. It is not changed. A wrong one is -EINVAL.
	 */
	const struct shmbuf_message *base;
	uint64_t reserved[1];
};

/**
 * The dtype that each tensor of `table` gets from the `dtype` of the load or save options.
 * @param out  Has room for `table->count`.
 * @return 0, or -EINVAL if a tensor would need a cast that there is not.
 */
SHMBUF_API int shmbuf_file_cast_dtypes(const struct shmbuf_message *table, enum shmbuf_dtype dtype,
				       enum shmbuf_dtype *out);

/**
 * For each tensor of `message`, the first one that is the same view, which a frame stores for both.
 * @param out  Has room for `message->count`.
 */
SHMBUF_API int shmbuf_file_find_ties(const struct shmbuf_message *message, size_t *out);

/** Called now and then on the calling thread, with bytes of decoded input. */
typedef void shmbuf_progress(void *context, uint64_t done, uint64_t total);

struct shmbuf_save_options {
	enum shmbuf_format format;
	enum shmbuf_dtype dtype; /* as in shmbuf_load_options; the cast comes before the codec */
	/*
	 * A frame takes any codec, and ND4J's files take "gzip". NULL keeps encoded tensors as they
	 * are in a frame, and decodes them for the other formats; "raw" always decodes.
	 */
	const char *codec;
	shmbuf_stream stream; /* on which device tensors are ready */
	shmbuf_progress *progress;
	void *progress_context;
	/*
	 * Write a folder of shards with at most so many bytes of data, or one tensor, in each. With
	 * 0, a folder or an index.json gets the shards of a conversion's input, or else 5 GB ones.
	 */
	uint64_t shard_size;
	/*
	 * For the codec "delta", as in shmbuf_message_encode_delta(), and for the deltas of a
	 * conversion's input. It must outlive a writer.
	 */
	const struct shmbuf_message *base;
	uint64_t reserved[2];
};

/**
 * Read a whole file, checking every checksum that it has. The tensors are writable, aligned, in C
 * order and in the order of the file. Safetensors metadata becomes `meta`, as a JSON object.
 * @param out  Set only on success. Release with shmbuf_message_release().
 */
SHMBUF_API int shmbuf_file_load(const char *path, const struct shmbuf_load_options *options,
				struct shmbuf_message *out);

/**
 * Write tensors with any strides, at any alignment and on any device, in bounded memory. The file
 * appears whole or not at all, also if the process is killed, and is synced before it replaces
 * another. .npy and ND4J's files hold one tensor alone, without its name or the meta, and
 * refuse a tree. A frame stores a tie once; safetensors has its values under each name.
 */
SHMBUF_API int shmbuf_file_save(const char *path, const struct shmbuf_message *message,
				const struct shmbuf_save_options *options);

/**
 * Read the next message from a pipe, socket or file, and not a byte more.
 * @param timeout  The longest that `fd` may stay silent. If it runs out before the first byte, the
 *                 call can be repeated; after any other failure, the stream is in mid-message.
 * @return 0, -EPIPE if the stream ended between messages, or another negative errno.
 */
SHMBUF_API int shmbuf_file_read(int fd, const struct shmbuf_load_options *options, double timeout,
				struct shmbuf_message *out);

/**
 * Write a message at the descriptor's position. `timeout` is the longest that it may stay full.
 * As with write(), a pipe with no reader raises SIGPIPE; a socket does not. A failure in
 * mid-message takes back what it appended to a file. On a pipe or socket, it makes every later
 * write fail with -EPIPE, since those bytes would pass for the rest of the message. A wrong base is
 * refused before anything is written, except in a conversion from one pipe to another.
 */
SHMBUF_API int shmbuf_file_write(int fd, const struct shmbuf_message *message,
				 const struct shmbuf_save_options *options, double timeout);

/** A path, or a descriptor that stays the caller's. */
struct shmbuf_file_end {
	const char *path; /* NULL means `fd` */
	int fd;
};

/**
 * Saving in steps: to learn that the path, format or codec is wrong before the data exists, or to
 * put several frames in one file. One thread at a time.
 */
struct shmbuf_writer;

SHMBUF_API int shmbuf_writer_open(struct shmbuf_file_end to,
				  const struct shmbuf_save_options *options, double timeout,
				  struct shmbuf_writer **out);

/** Only the frame takes a second message. After a failure, the writer can only be closed. */
SHMBUF_API int shmbuf_writer_write(struct shmbuf_writer *writer,
				   const struct shmbuf_message *message);

/**
 * Begin a message whose elements come later, through shmbuf_writer_append(). Only the names,
 * dtypes, shapes, meta and structure of `table` count, and they are copied. Its tensors need no
 * data, and none is tied.
 */
SHMBUF_API int shmbuf_writer_begin(struct shmbuf_writer *writer,
				   const struct shmbuf_message *table);

/** Pieces of a multiple of this many elements are written without being gathered first. */
#define SHMBUF_PIECE_ELEMENTS ((int64_t)1 << 20)

/**
 * Write the next elements of the message: tensor after tensor, each in C order. An empty tensor
 * needs no call, and the last element ends the message. Memory stays bounded, except that the
 * codecs "flexible" and "adaptive" gather each tensor whole.
 * @param piece  Has the dtype of its tensor and does not reach past its end; any shape, strides,
 *               codec and device will do. It is released, also on failure. Given the last handle to
 *               its buffer, the write goes on while you make the next piece. Any other memory is
 *               yours again on return.
 */
SHMBUF_API int shmbuf_writer_append(struct shmbuf_writer *writer, struct shmbuf_tensor *piece);

/**
 * Make the file appear at its path. Closing without this leaves nothing there.
 * @return 0, -EINVAL if a message still lacks elements, or another negative errno.
 */
SHMBUF_API int shmbuf_writer_commit(struct shmbuf_writer *writer);
SHMBUF_API void shmbuf_writer_close(struct shmbuf_writer *writer);

/**
 * Close, and leave a stream so that its reader fails with "cut short" instead of taking the
 * messages so far for all of them. Closing does the same if a later message failed or is
 * unfinished.
 */
SHMBUF_API void shmbuf_writer_abort(struct shmbuf_writer *writer);

struct shmbuf_convert_stats {
	uint64_t messages;
	uint64_t tensors;
	uint64_t bytes_read;
	uint64_t bytes_written;
	uint64_t reserved[4];
};

/**
 * Stream `from`, to its end, into `to`, in bounded memory. A path is written as shmbuf_file_save()
 * writes it, and may be the input's own. Several messages in a row become as many frames.
 * @param stats  May be NULL.
 */
SHMBUF_API int shmbuf_file_convert(struct shmbuf_file_end from, struct shmbuf_file_end to,
				   const struct shmbuf_save_options *options, double timeout,
				   struct shmbuf_convert_stats *stats);

/** How one tensor lies in a file. */
struct shmbuf_stored {
	const char *codec; /* "raw", a codec's name, or one of ND4J's, such as "GZIP" */
	bool lossy;
	uint64_t size;	      /* of its elements, decoded */
	uint64_t stored_size; /* of its payload in the file; 0 for a tie */
	const char *tied_to;  /* the earlier tensor whose memory it shares, or NULL */
	uint64_t reserved[3];
};

struct shmbuf_file_info {
	enum shmbuf_format format;
	uint64_t file_size;
	struct shmbuf_message table;	    /* names, dtypes, shapes and meta; no tensor has data */
	const struct shmbuf_stored *stored; /* one for each entry of `table` */
	uint64_t message_size;		    /* the bytes of the file that this message takes */
	uint64_t reserved[3];
};

/** Describe a file's first message from its headers alone. No payload is read or checked. */
SHMBUF_API int shmbuf_file_describe(const char *path, struct shmbuf_file_info *out);
SHMBUF_API void shmbuf_file_info_release(struct shmbuf_file_info *info);

/**
 * Reading the messages of a file or stream in turn. One thread at a time. After a failure other
 * than -EPIPE, shmbuf_reader_read_tensor()'s -ENOENT, or a timeout before a message's first byte,
 * it can only be closed.
 */
struct shmbuf_reader;

/** `timeout` is the longest that the input may stay silent, here and in each later call. */
SHMBUF_API int shmbuf_reader_open(struct shmbuf_file_end from, double timeout,
				  struct shmbuf_reader **out);

/**
 * Have each later message hold only these tensors, in the order of the file. The others are not
 * read, checked or decoded, and a tree becomes flat. A message that lacks one is -ENOKEY.
 * @param names  Ends with NULL, and its strings must outlive their use. NULL selects all again.
 */
SHMBUF_API int shmbuf_reader_select(struct shmbuf_reader *reader, const char *const *names);

/** shmbuf_file_convert() from a reader that has read nothing yet. */
SHMBUF_API int shmbuf_reader_convert(struct shmbuf_reader *reader, struct shmbuf_file_end to,
				     const struct shmbuf_save_options *options, double timeout,
				     struct shmbuf_convert_stats *stats);

/**
 * Load the next message, as shmbuf_file_load() does.
 * @return 0, -EPIPE after the last message, -EBADMSG for an empty input, or another negative errno.
 */
SHMBUF_API int shmbuf_reader_read(struct shmbuf_reader *reader,
				  const struct shmbuf_load_options *options,
				  struct shmbuf_message *out);

/**
 * Load one tensor of the current message, or of the next if none is under way, and pass over those
 * before it. So a file of any size can be read a tensor at a time, in the order of its table.
 * A tie lies where its first name does.
 * @param options  Its `dtype` must be unset.
 * @return As shmbuf_reader_read(), or -ENOENT if the rest of the message has no such tensor.
 */
SHMBUF_API int shmbuf_reader_read_tensor(struct shmbuf_reader *reader, const char *name,
					 const struct shmbuf_load_options *options,
					 struct shmbuf_tensor *out);

/**
 * Describe the next message and pass over it. Returns as shmbuf_reader_read() does. A stream's
 * `file_size` is the bytes so far.
 */
SHMBUF_API int shmbuf_reader_describe(struct shmbuf_reader *reader, struct shmbuf_file_info *out);

/** A descriptor is left after the last message that was read. */
SHMBUF_API void shmbuf_reader_close(struct shmbuf_reader *reader);

#endif
