native_sources += files('batch.c', 'call.c', 'ops.c', 'registered.c', 'signatures.c', 'sparse.c')
package_entries += ['_ops.pyi', 'ops.py']
