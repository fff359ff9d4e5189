bench_sources += files('handoff.c', 'memory.c', 'message_rate.c', 'ping_pong.c')

# Debian keeps iceoryx's headers in a folder named after its version.
iceoryx_headers = declare_dependency(compile_args: '-isystem/usr/include/iceoryx/v2.0.3')
iceoryx = cc.find_library('iceoryx_binding_c', required: false,
  has_headers: 'iceoryx_binding_c/api.h', header_dependencies: iceoryx_headers)
bench_sources += files(iceoryx.found() ? 'iceoryx.c' : 'iceoryx_absent.c')
bench_deps += [iceoryx, iceoryx_headers]
