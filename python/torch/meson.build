native_sources += files('collate.c', 'transport.c')
package_entries += 'torch'
