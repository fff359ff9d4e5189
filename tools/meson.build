# The command sees only the public headers, and its own as "cli/...".
command_deps = [dependency('jansson'), dependency('ncursesw'), dependency('numa'), cc.find_library('m')]
command_lib = static_library('command',
  'cli/commands/completion.c',
  'cli/commands/convert.c',
  'cli/commands/demo.c',
  'cli/commands/doctor.c',
  'cli/commands/help.c',
  'cli/commands/inbox.c',
  'cli/commands/inspect.c',
  'cli/commands/ls.c',
  'cli/commands/recv.c',
  'cli/commands/reduction.c',
  'cli/commands/send.c',
  'cli/commands/store.c',
  'cli/commands/top.c',
  'cli/common.c',
  'cli/files.c',
  'cli/main.c',
  'cli/proc/blocks.c',
  'cli/proc/entries.c',
  'cli/proc/filter.c',
  'cli/proc/groups.c',
  'cli/proc/links.c',
  'cli/proc/memory.c',
  'cli/proc/queues.c',
  'cli/proc/survey.c',
  'cli/render/progress.c',
  'cli/render/report.c',
  'cli/render/table.c',
  'cli/render/tensors.c',
  'cli/render/text.c',
  include_directories: '../include',
  dependencies: command_deps,
)

# Linked statically, since a wheel has no library. tests/cli links it with the shared one too.
command = executable('shmbuf',
  link_whole: command_lib,
  link_with: static_lib,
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
