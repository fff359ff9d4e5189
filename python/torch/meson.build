native_sources += files('torch.c')
