command_sources = files(
  'cli/blocks.c',
  'cli/common.c',
  'cli/completion.c',
  'cli/convert.c',
  'cli/demo.c',
  'cli/doctor.c',
  'cli/entries.c',
  'cli/files.c',
  'cli/help.c',
  'cli/holdings.c',
  'cli/inbox.c',
  'cli/inspect.c',
  'cli/inspect_live.c',
  'cli/inspect_stored.c',
  'cli/links.c',
  'cli/ls.c',
  'cli/main.c',
  'cli/options.c',
  'cli/pages.c',
  'cli/paths.c',
  'cli/process.c',
  'cli/progress.c',
  'cli/prometheus.c',
  'cli/recv.c',
  'cli/reduction.c',
  'cli/screen.c',
  'cli/send.c',
  'cli/statistics.c',
  'cli/store.c',
  'cli/survey.c',
  'cli/table.c',
  'cli/tensors.c',
  'cli/text.c',
  'cli/top.c',
)

# Linked statically, since a wheel has no library, and the admin commands use private headers.
command = executable('shmbuf', command_sources,
  dependencies: [static_dep, dependency('jansson'), dependency('ncursesw')],
  install: true,
  install_tag: 'bin',
)

# The command writes its own man pages, from the descriptions that its --help comes from.
foreach topic : ['', 'completion', 'convert', 'demo', 'doctor', 'get', 'help', 'inspect', 'ls',
                 'put', 'recv', 'rm', 'send', 'top']
  custom_target(
    output: topic == '' ? 'shmbuf.1' : 'shmbuf-@0@.1'.format(topic),
    command: [command, 'help', '--man'] + (topic == '' ? [] : [topic]),
    capture: true,
    install: true,
    install_dir: get_option('mandir') / 'man1',
    install_tag: 'man',
  )
endforeach

install_data('cli/shmbuf.bash',
  rename: 'shmbuf',
  install_dir: get_option('datadir') / 'bash-completion/completions',
  install_tag: 'man',
)
