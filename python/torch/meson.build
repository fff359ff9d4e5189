native_sources += files('collate.c', 'team.c', 'transport.c')
package_entries += 'torch'
