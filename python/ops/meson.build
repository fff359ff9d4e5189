native_sources += files('batch.c', 'binding.c', 'ops.c', 'registered.c', 'signatures.c', 'sparse.c')
package_entries += ['_ops.pyi', 'ops.py']
