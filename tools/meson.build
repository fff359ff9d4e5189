command_sources = files(
  'cli/common.c',
  'cli/completion.c',
  'cli/files.c',
  'cli/help.c',
  'cli/main.c',
  'cli/options.c',
  'cli/commands/convert.c',
  'cli/commands/demo.c',
  'cli/commands/doctor.c',
  'cli/commands/fast_paths.c',
  'cli/commands/inbox.c',
  'cli/commands/inspect.c',
  'cli/commands/inspect_live.c',
  'cli/commands/inspect_stored.c',
  'cli/commands/ls.c',
  'cli/commands/recv.c',
  'cli/commands/reduction.c',
  'cli/commands/send.c',
  'cli/commands/store.c',
  'cli/commands/top.c',
  'cli/proc/blocks.c',
  'cli/proc/pages.c',
  'cli/proc/process.c',
  'cli/proc/survey.c',
  'cli/render/entries.c',
  'cli/render/holdings.c',
  'cli/render/links.c',
  'cli/render/progress.c',
  'cli/render/prometheus.c',
  'cli/render/screen.c',
  'cli/render/statistics.c',
  'cli/render/table.c',
  'cli/render/tensors.c',
  'cli/render/text.c',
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
