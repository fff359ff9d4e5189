python = import('python').find_installation(pure: false)

# The extension module's sources, and the entries of the package's folder.
native_sources = files(
  'native/accumulate.c',
  'native/arguments.c',
  'native/channel.c',
  'native/channel_transfer.c',
  'native/channel_unwinding.c',
  'native/codec.c',
  'native/cuda.c',
  'native/encoder.c',
  'native/errors.c',
  'native/file.c',
  'native/message.c',
  'native/module.c',
  'native/operands.c',
  'native/outgoing.c',
  'native/pool.c',
  'native/record_table.c',
  'native/tree.c',
  'native/tree_parse.c',
  'native/interop/adopt.c',
  'native/interop/buffer_protocol.c',
  'native/interop/dtypes.c',
  'native/interop/export.c',
  'native/interop/import.c',
  'native/interop/staging.c',
  'native/tensor/elements.c',
  'native/tensor/tensor.c',
  'native/tensor/views.c',
)
package_entries = [
  '__init__.py',
  '_asyncio.py',
  '_interop.py',
  '_native.pyi',
  '_record_table.py',
  '_records.py',
  '_shared_list.py',
  '_support.py',
  '_unwinding.py',
  'cuda.pyi',
  'py.typed',
]

subdir('group')
subdir('multiprocessing')
subdir('ops')
subdir('torch')
subdir('shmbuf')

install_subdir('shmbuf',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_files: 'meson.build',
  exclude_directories: [
    '__pycache__',
    'multiprocessing/__pycache__',
    'torch/__pycache__',
    'torch/distributed/__pycache__',
  ],
)
