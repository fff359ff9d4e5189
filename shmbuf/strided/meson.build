lib_sources += files('copy.c', 'layout.c', 'view.c', 'walk.c')
isa_sources += files('block.c')
