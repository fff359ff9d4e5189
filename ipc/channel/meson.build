lib_sources += files('channel.c', 'link.c', 'peers.c')

message_path_sources += files('descriptor.c', 'loans.c', 'receive.c', 'ring.c', 'send.c', 'wait.c')
