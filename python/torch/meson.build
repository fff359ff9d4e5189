native_sources += files('batch.c', 'pack.c', 'raw_queue.c', 'torch.c', 'unpack.c')
package_entries += 'torch'
