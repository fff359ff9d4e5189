native_sources += files('collate.c', 'pickled_batch.c', 'transport.c')
package_entries += 'torch'
