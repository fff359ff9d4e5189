lib_sources += files('channel.c', 'peers.c')

message_path_sources += files('receive.c', 'send.c', 'wait.c')

subdir('link')
