lib_deps += dependency('libxxhash')

lib_sources += files(
  'channel.c',
  'channel_peers.c',
  'control.c',
  'link.c',
  'rendezvous.c',
  'waiter.c',
)

message_path_sources += files(
  'borrowing.c',
  'channel_receive.c',
  'channel_send.c',
  'channel_wait.c',
  'lending.c',
  'link_receive.c',
  'link_send.c',
  'outbox.c',
  'parcel.c',
  'table.c',
  'unpack.c',
)
