lib_sources += []
