lib_deps += dependency('libxxhash')

lib_sources += files('control.c', 'rendezvous.c', 'segment_table.c')
