native_sources += files(
  'frames.c',
  'lent_tensors.c',
  'mailboxes.c',
  'pickled_batch.c',
  'pickled_batch_read.c',
  'pickled_batch_write.c',
  'plain_tensor.c',
  'private_memory.c',
  'raw_queue.c',
)
package_entries += ['joblib.py', 'multiprocessing']
