python = import('python').find_installation(pure: false)

# The extension module's sources, and the entries of the package's folder.
native_sources = files(
  'native/adopt.c',
  'native/arguments.c',
  'native/buffer_protocol.c',
  'native/call.c',
  'native/channel.c',
  'native/channel_transfer.c',
  'native/codec.c',
  'native/cuda.c',
  'native/encoder.c',
  'native/errors.c',
  'native/export.c',
  'native/file.c',
  'native/foreign.c',
  'native/group.c',
  'native/message.c',
  'native/module.c',
  'native/pool.c',
  'native/tensor.c',
  'native/tensor_copies.c',
  'native/tensor_elements.c',
  'native/tensor_views.c',
)
package_entries = [
  '__init__.py',
  '_asyncio.py',
  '_native.pyi',
  '_records.py',
  '_support.py',
  'cuda.pyi',
  'py.typed',
]

subdir('ops')
subdir('torch')
subdir('shmbuf')

install_subdir('shmbuf',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_files: 'meson.build',
  exclude_directories: ['__pycache__', 'torch/__pycache__'],
)
