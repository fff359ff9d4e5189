lib_sources += files('copy.c', 'layout.c', 'structure.c', 'view.c', 'walk.c')

message_path_sources += files('dtype.c', 'message.c', 'tensor.c')

isa_sources += files('block.c')
