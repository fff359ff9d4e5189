lib_sources += files('format.c', 'frame.c', 'json.c', 'nd4j.c', 'npy.c', 'safetensors.c')
