c_tests += {'name': 'status', 'sources': files('test_status.c')}

# The shared library exports only the public API, so this links only if the command keeps to that.
test('command_on_shared_library',
  executable('shmbuf-shared', link_whole: command_lib, link_with: shared_lib),
  args: ['ls'],
)
