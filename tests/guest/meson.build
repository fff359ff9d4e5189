# A sanitizer's shadow memory would not fit the guest.
if host_machine.cpu_family() == 'x86_64' and get_option('b_sanitize') == 'none'
  test('numa_guest', files('boot')[0],
    args: [executable('test_numa', 'test_numa.c', dependencies: test_support),
      meson.current_build_dir() / 'machine'],
    timeout: 240,
    priority: 1,
  )
endif
