# A sanitizer's shadow memory would not fit the guest.
if host_machine.cpu_family() == 'x86_64' and get_option('b_sanitize') == 'none'
  guest_init = executable('test_numa', 'test_numa.c', dependencies: test_support)
  test('numa_guest', files('boot')[0],
    args: [guest_init.full_path(), meson.current_build_dir() / 'machine'],
    depends: guest_init,
    timeout: 240,
    priority: 1,
  )
endif
