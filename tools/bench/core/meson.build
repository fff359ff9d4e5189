bench_sources += files('handoff.c', 'memory.c', 'message_rate.c', 'ping_pong.c')

iceoryx = cc.find_library('iceoryx_binding_c', has_headers: 'iceoryx_binding_c/api.h', required: false)
bench_sources += files(iceoryx.found() ? 'iceoryx.c' : 'iceoryx_absent.c')
bench_deps += iceoryx
