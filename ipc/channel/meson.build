lib_sources += files('channel.c', 'doorbell.c', 'drain.c', 'event_loop.c', 'link.c', 'peers.c')

message_path_sources += files('descriptor.c', 'descriptor_unpack.c', 'loans.c')
message_path_sources += files('receive.c', 'ring.c', 'send.c', 'wait.c')
