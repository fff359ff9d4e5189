lib_sources += files(
  'alloc.c',
  'arena.c',
  'get.c',
  'gpu_borrow.c',
  'gpu_loans.c',
  'item.c',
  'lease.c',
  'list.c',
  'mailbox.c',
  'put.c',
  'queue.c',
  'sweep.c',
)
