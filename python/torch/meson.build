native_sources += files(
  'collate.c',
  'mailboxes.c',
  'pickled_batch.c',
  'pickled_batch_read.c',
  'plain_tensor.c',
  'transport.c',
)
package_entries += 'torch'
