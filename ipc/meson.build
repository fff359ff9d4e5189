lib_deps += dependency('libxxhash')

lib_sources += files(
  'borrowing.c',
  'channel.c',
  'channel_peers.c',
  'channel_receive.c',
  'channel_send.c',
  'channel_wait.c',
  'control.c',
  'lending.c',
  'link.c',
  'link_receive.c',
  'link_send.c',
  'outbox.c',
  'parcel.c',
  'rendezvous.c',
  'table.c',
  'unpack.c',
  'waiter.c',
)
