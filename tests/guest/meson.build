# A sanitizer's shadow memory would not fit the guest.
if host_machine.cpu_family() == 'x86_64' and get_option('b_sanitize') == 'none'
  test('guest', files('boot')[0],
    args: [
      executable('test_guest', 'main.c', 'test_limits.c', 'test_numa.c',
        dependencies: [test_support, workload]),
      command,
      meson.current_build_dir() / 'machine',
    ],
    timeout: 240,
    priority: 1,
  )
endif
