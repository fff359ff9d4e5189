lib_sources += files('channel.c', 'doorbell.c', 'drain.c', 'event_loop.c', 'link.c', 'peers.c')

message_path_sources += files('descriptor.c', 'loans.c', 'receive.c', 'ring.c', 'send.c', 'wait.c')
