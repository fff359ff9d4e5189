lib_sources += files('link.c')

message_path_sources += files(
  'borrowing.c',
  'descriptor.c',
  'lending.c',
  'link_receive.c',
  'link_send.c',
  'outbox.c',
  'unpack.c',
  'wire_format.c',
)
