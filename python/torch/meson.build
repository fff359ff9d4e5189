native_sources += files('collate.c', 'mailboxes.c', 'pickled_batch.c', 'plain_tensor.c', 'transport.c')
package_entries += 'torch'
