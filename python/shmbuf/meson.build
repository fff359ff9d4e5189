native = python.extension_module('_native', native_sources,
  dependencies: static_dep,
  limited_api: '3.11',
  # The library's symbols stay private, so that calls to them are direct.
  link_args: '-Wl,--exclude-libs,ALL',
  install: true,
  install_tag: 'python-runtime',
  subdir: 'shmbuf',
)

# Links to the sources make the build's python/ folder importable, and edits take effect at once.
links = []
foreach entry : package_entries
  links += custom_target(output: entry,
    command: ['ln', '-sfnr', meson.current_source_dir() / entry, '@OUTPUT@'],
    build_by_default: true,
  )
endforeach
alias_target('module', native, links)
